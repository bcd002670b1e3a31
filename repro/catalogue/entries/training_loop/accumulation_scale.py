from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="accumulation-scale",
    title="an accumulated loss is divided by the micro-batch count twice, or never",
    topic=Topic.TRAINING_LOOP,
    symptom=Verdict.MISMATCH,
    cause="Lightning and accelerate divide the loss by the number of micro-batches. The HF Trainer does not if it "
    "believes that the loss was divided by num_items_in_batch.",
    trigger="Accumulation with a compute_loss that returns a plain mean, with a division of your own on top of the "
    "framework's, or with loss.backward() in place of accelerator.backward(loss).",
    advice="In the HF Trainer, sum the loss and divide it by num_items_in_batch, or set loss_is_scaled_for_ga = False "
    "(model_accepts_loss_kwargs on older releases). Elsewhere, let the framework alone divide.",
    links=("https://github.com/huggingface/transformers/issues/47688",),
)
