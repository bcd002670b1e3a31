from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="weights-differ-at-start",
    title="ranks start from different weights",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="DDP copies rank 0's weights to the others once, when it is built. Weights that are set later, or outside "
    "DDP, stay different.",
    trigger="Loading a checkpoint on one rank, or initialising layers, after wrapping; or syncing by hand without a "
    "first broadcast.",
    advice="Load and initialise before wrapping in DDP, or broadcast the parameters from rank 0 afterwards.",
)
