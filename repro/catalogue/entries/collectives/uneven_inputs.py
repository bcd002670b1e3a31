from ....core.outcome import Verdict
from ...entry import Bug, Topic
from . import collective_mismatch

BUG = Bug(
    id="uneven-inputs",
    title="ranks run different numbers of backwards",
    topic=Topic.COLLECTIVES,
    symptom=Verdict.HANG,
    cause="Each synced backward is a collective. A rank with one batch more waits in it for ranks that have moved on.",
    trigger="Shards of different lengths, or a batch that one rank skips or stops at.",
    advice="Give every rank the same number of batches (DistributedSampler does), or train under `with model.join():`. "
    "All-reduce any decision to skip or stop.",
    links=("https://github.com/pytorch/pytorch/issues/141069",),
    signatures=collective_mismatch.BUG.signatures,
    clues=(r"run_backward|allreduce_hook",),
)
