from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="backward-inside-forward",
    title="a backward within the model's forward is never synced",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="DDP prepares its all-reduce when the wrapper's forward returns. A backward that runs before then gives "
    "gradients that stay on their rank.",
    trigger="A layer that calls backward and steps an optimizer of its own within forward, as some codebooks do.",
    advice="All-reduce those gradients and divide them by the world size before their step, or add that loss to the "
    "one that forward returns.",
)
