from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="last-backward-unsynced",
    title="the last micro-batch of a step runs under no_sync",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="Gradients are averaged only by a backward whose forward ran outside no_sync. What is added after the last "
    "such backward stays on its rank.",
    trigger="Accumulation in which the micro-batch that syncs is not the one before the optimizer step.",
    advice="Use one condition for both: leave no_sync, for forward and backward, on exactly the micro-batch after "
    "which the optimizer steps.",
    links=("https://github.com/modelscope/FunASR/pull/3472",),
)
