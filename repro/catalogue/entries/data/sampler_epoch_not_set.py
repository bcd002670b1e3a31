from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="sampler-epoch-not-set",
    title="DistributedSampler shuffles every epoch alike",
    topic=Topic.DATA,
    symptom=Verdict.MISMATCH,
    cause="The sampler seeds its shuffle with the epoch that it was told. Untold, each rank sees the same batches in "
    "every epoch, where one process would reshuffle.",
    trigger="DistributedSampler(shuffle=True) over several epochs, without set_epoch.",
    advice="Call sampler.set_epoch(epoch) before each epoch.",
)
