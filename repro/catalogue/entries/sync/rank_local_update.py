from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="rank-local-update",
    title="ranks make different updates after the sync",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="DDP keeps the copies equal only if every rank does the same with the averaged gradient.",
    trigger="After the backward, something that depends on the rank: scaling by a local count, noise, a skipped step, "
    "optimizer state loaded on one rank, or an edit of the weights.",
    advice="Do the same on every rank between backward and the next forward: all-reduce any value that a decision "
    "depends on, and load the same optimizer state everywhere.",
)
