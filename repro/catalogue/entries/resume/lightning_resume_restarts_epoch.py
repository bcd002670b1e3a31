from ....core.cell import Cell, Framework
from ....core.outcome import Environment, Verdict
from ....core.resume_axes import Loader, Resume
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.framework is Framework.LIGHTNING and cell.resume is Resume.MID_EPOCH and cell.loader is Loader.PLAIN


BUG = Bug(
    id="lightning-resume-restarts-epoch",
    title="Lightning reads an epoch from its start again after a resume within it",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="Lightning restores its count of batches, but not the place of a plain DataLoader. So the first samples of "
    "the epoch come twice, and the last ones not at all. Lightning documents this, and warns of it.",
    trigger="A checkpoint from within an epoch, such as that of every_n_train_steps, and a loader without state_dict.",
    advice="Resume only from the end of an epoch, or use torchdata's StatefulDataLoader with a "
    "StatefulDistributedSampler.",
    affected=(
        Affected("lightning"),
        Affected("pytorch-lightning"),
    ),
    onset=Onset.IN_THE_SAMPLES,
    example="framework=lightning resume=mid_epoch",
    strikes=_strikes,
    no_diff="it is a documented limit of Lightning",
)
