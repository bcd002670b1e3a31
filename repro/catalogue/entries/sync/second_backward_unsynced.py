from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="second-backward-unsynced",
    title="a second backward for one forward is not synced",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="Each forward through DDP prepares one all-reduce. The first backward uses it up, and a later one adds "
    "gradients that stay on their rank.",
    trigger="Two backwards with no DDP forward between them, as with retain_graph=True or two forwards in a row.",
    advice="Add the losses and call backward once, or give each backward a forward of its own directly before it.",
)
