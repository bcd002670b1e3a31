from ....core.cell import Cell, Framework
from ....core.outcome import Environment, Verdict
from ....core.resume_axes import Loader, Resume
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.framework is Framework.LIGHTNING and cell.resume is Resume.LAST_BATCH and cell.loader is Loader.STATEFUL


BUG = Bug(
    id="lightning-resume-skips-epoch",
    title="Lightning skips a whole epoch after a resume with a StatefulDataLoader",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="A save on an epoch's last batch holds a loader that has read everything and has not yet ended. The resume "
    "loads that, counts on to the next epoch, and finds nothing to read in it. Lightning does not document this.",
    trigger="A StatefulDataLoader, and a checkpoint of every_n_train_steps that falls on the last batch of an epoch.",
    advice="Resume from the checkpoint that ModelCheckpoint writes at the end of that epoch, or choose an interval "
    "that never falls on a last batch.",
    affected=(
        Affected("lightning", ">=2.2"),
        Affected("pytorch-lightning", ">=2.2"),
    ),
    onset=Onset.IN_THE_SAMPLES,
    example="framework=lightning resume=last_batch loader=stateful",
    strikes=_strikes,
)
