from ....core.outcome import Verdict
from ...entry import Affected, Bug, Fix, Topic

BUG = Bug(
    id="join-optimizer-state",
    title="after Join, ranks hold different optimizer state, learning rates and loss scales",
    topic=Topic.JOIN,
    symptom=Verdict.MISMATCH,
    cause="When Join ends, it copies the weights from a rank that trained to the end, and nothing else. A rank that "
    "ran out early has also missed the steps of its optimizer, its scheduler and its GradScaler. In the next epoch "
    "each rank makes another update of the same gradient, and the replicas drift apart until Join ends again.",
    trigger="Training on after a Join block with uneven inputs, with momentum or Adam, a scheduler that steps with "
    "each batch, or a GradScaler.",
    advice="After each Join block, load the state_dict() of the optimizer, the scheduler and the GradScaler from a "
    "rank that had the most batches. Or give every rank the same number of steps.",
    links=("https://github.com/pytorch/pytorch/issues/90057",),
    affected=(Affected("torch", ">=1.11"),),
    fix=Fix(
        "when Join ends, the ranks that ran out early take the state of the optimizers, schedulers and scalers too",
        "At the end of a Join block with uneven inputs, a search of Python's objects and a broadcast of that state.",
        releases=">=2.0",
    ),
    no_diff="no change to upstream's source has been proven. Join is never told of the optimizer, the scheduler or the "
    "loss scale, so syncing them would need a new interface",
)
