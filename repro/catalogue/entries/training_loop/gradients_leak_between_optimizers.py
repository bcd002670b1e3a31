from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="gradients-leak-between-optimizers",
    title="an optimizer also applies the gradient of another optimizer's loss",
    topic=Topic.TRAINING_LOOP,
    symptom=Verdict.MISMATCH,
    cause="A backward leaves gradients in every model that its loss ran through, and an optimizer resets only its own. "
    "So a discriminator also learns to be fooled.",
    trigger="A GAN or an actor and a critic, with zero_grad() only after each optimizer's step.",
    advice="Call each optimizer's zero_grad() directly before its own backward, or freeze the other model meanwhile "
    "(in Lightning, toggle_optimizer).",
    links=("https://github.com/Lightning-AI/pytorch-lightning/issues/591",),
)
