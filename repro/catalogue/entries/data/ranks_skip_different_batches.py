from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="ranks-skip-different-batches",
    title="ranks skip different batches",
    topic=Topic.DATA,
    symptom=Verdict.MISMATCH,
    cause="A rank that passes over a batch takes its next one while the others train on theirs. It runs out first, and "
    "its next collective then meets their gradient sync, or they wait for it for ever.",
    trigger="A continue in the training loop that depends on the rank's own batch, or a resume that skips another "
    "number of batches on each rank.",
    advice="Decide together: all-reduce the flag with MAX, and skip on every rank. Or keep the batch, and multiply its "
    "loss by 0.",
)
