from ....core.outcome import Verdict
from ...entry import Affected, Bug, Topic

BUG = Bug(
    id="pipeline-replicate-unsynced",
    title="a pipeline stage under replicate() leaves its last micro-batches unsynced",
    topic=Topic.PIPELINES,
    symptom=Verdict.MISMATCH,
    cause="A stage knows how to put off the sync of DistributedDataParallel and of FSDP2. replicate() is "
    "neither, so it syncs only the first backward after a forward, and a schedule ends in several "
    "backwards. It is no public API, and torch documents no pipeline with it.",
    trigger="A pipeline stage under torch.distributed._composable.replicate.",
    advice="Use replicate from torch.distributed._composable.replicate_with_fsdp.",
    affected=(Affected("torch", ">=2.7"),),
)
