from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="gradients-not-averaged",
    title="gradients are off by the number of ranks",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="With a loss that is a mean, one process's gradient is the average of the ranks' gradients. DDP takes that "
    "average by itself.",
    trigger="An all-reduce of gradients, by hand or in a communication hook, with no division by the world size; or a "
    "division after DDP has averaged.",
    advice="Divide by the world size exactly once: after your own all_reduce, and not at all under DDP.",
)
