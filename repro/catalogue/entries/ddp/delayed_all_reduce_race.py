from ....core.outcome import Verdict
from ...entry import Affected, Bug, Topic

BUG = Bug(
    id="delayed-all-reduce-race",
    title="backward returns before DDP's delayed all-reduce has ended",
    topic=Topic.DDP,
    symptom=Verdict.MISMATCH,
    cause="DDP starts that all-reduce without waiting, and drops its handle. The optimizer can then read a gradient "
    "that is half reduced.",
    trigger="DistributedDataParallel(delay_all_reduce_named_params=...), most often with a large delayed parameter.",
    advice="Do not delay any parameter.",
    affected=(Affected("torch", ">=2.1"),),
)
