from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="clip-before-sync",
    title="gradients are clipped before they are complete",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="Clipping is not linear, so the sum of clipped parts is not the clipped sum.",
    trigger="Clipping after each micro-batch, or before an all-reduce by hand.",
    advice="Clip once for each step, after its last backward and directly before optimizer.step(). Within "
    "accelerator.accumulate, put the clip under `if accelerator.sync_gradients:`.",
)
