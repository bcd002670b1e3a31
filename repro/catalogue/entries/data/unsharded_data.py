from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="unsharded-data",
    title="ranks train on the same samples",
    topic=Topic.DATA,
    symptom=Verdict.MISMATCH,
    cause="DDP does not split the data. Ranks that read the same samples repeat each other's work, and an epoch sees "
    "each sample more than once.",
    trigger="A DataLoader without a DistributedSampler, an iterable dataset that ignores the rank, or a sampler whose "
    "seed differs between ranks.",
    advice="Give the loader a DistributedSampler with the same seed on every rank. Split an iterable dataset by rank, "
    "and add the rank to the seed of batches that you draw at random.",
    links=("https://github.com/huggingface/datasets/issues/5360",),
)
