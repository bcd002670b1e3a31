from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="resume-differs",
    title="training differs after a resume, from state that is in no model or optimizer",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="Something else that training depends on has not come back.",
    trigger="A count of steps behind a loss's weight or a temperature, a layer that was unfrozen or put into eval "
    "mode, a queue in a plain attribute, or the state of a comm hook.",
    advice="Look for what the step reads and earlier steps change. Save it, or compute it from the restored step.",
)
