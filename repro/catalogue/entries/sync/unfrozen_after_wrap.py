from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="unfrozen-after-wrap",
    title="parameters are unfrozen after DDP was built",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="DDP syncs only the parameters that required a gradient when it was built.",
    trigger="requires_grad set to True on a parameter of a model that is already wrapped.",
    advice="Build DDP again after unfreezing: delete the old wrapper, then model = DDP(net).",
    links=("https://github.com/facebookresearch/detectron2/issues/2486",),
)
