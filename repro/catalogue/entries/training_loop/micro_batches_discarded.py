from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="micro-batches-discarded",
    title="accumulated gradients are reset before the step",
    topic=Topic.TRAINING_LOOP,
    symptom=Verdict.MISMATCH,
    cause="zero_grad runs between the micro-batches of one step, so only the last of them trains the model.",
    trigger="Accumulation with zero_grad before each backward. Under accelerator.accumulate, zero_grad takes effect on "
    "exactly the micro-batch that steps.",
    advice="Call zero_grad() directly after optimizer.step().",
)
