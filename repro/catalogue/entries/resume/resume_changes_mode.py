from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="resume-changes-mode",
    title="layers are in another mode after a resume",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="A state dict does not hold train or eval mode, so dropout and BatchNorm behave differently from then on.",
    trigger="from_pretrained returns a model in eval mode; or the script freezes BatchNorm at a step or an epoch that "
    "the resumed run has already passed.",
    advice="Set the modes after the load: call model.train(), and then eval() on whatever should be frozen by now.",
)
