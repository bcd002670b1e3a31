from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="update-depends-on-ranks",
    title="a hook, a scale or a clip gives another gradient than in one process",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="One process that is given the same gradient hands the optimizer another, so training changes with the "
    "number of ranks.",
    trigger="A gradient hook that clips each rank's own gradient; a limit, a norm or a factor that is computed from "
    "the world size; a norm that is put together wrongly from shards.",
    advice="Keep the world size out of the clip's limit, its norm and any factor on the gradients: the sync has "
    "already averaged them.",
)
