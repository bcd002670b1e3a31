from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="rank-local-buffer",
    title="the loss depends on a buffer that each rank updates from its own samples",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="DDP does not average buffers. It overwrites them with rank 0's, or leaves each rank its own, so they never "
    "hold what one process would have learnt from all the samples.",
    trigger="A codebook's moving average, a running centre or a queue of negatives that is updated in the forward.",
    advice="All-reduce or all-gather what goes into the buffer before you update it. A queue that is meant to be each "
    "rank's own needs no change.",
)
