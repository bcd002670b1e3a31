from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="samples-left-out",
    title="the data is split into more shards than there are ranks",
    topic=Topic.DATA,
    symptom=Verdict.MISMATCH,
    cause="Each rank reads one shard, so the others are never trained on in that epoch.",
    trigger="A loader that has a DistributedSampler and also goes through accelerator.prepare, or a num_replicas above "
    "the world size.",
    advice="Shard once: drop the DistributedSampler from a loader that accelerate prepares, and leave num_replicas at "
    "its default.",
)
