from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="saved-tensor-modified",
    title="a tensor that the backward needs was changed in place",
    topic=Topic.TRAINING_LOOP,
    symptom=Verdict.CRASH,
    cause="Autograd saves tensors without copying them, and refuses one that has been written to since.",
    trigger="An optimizer steps between a forward and its backward, as in a GAN that computes both losses first; or "
    "inplace=True or += overwrites an activation.",
    advice="Run every backward before the step, or the forward again after it. For an activation, use the form that is "
    "not in place. torch.autograd.set_detect_anomaly(True) names the forward's line.",
    links=("https://github.com/pytorch/pytorch/issues/39141", "https://github.com/qianyu-dlut/MVANet/issues/2"),
    signatures=(r"variables needed for gradient computation has been modified by an inplace operation",),
)
