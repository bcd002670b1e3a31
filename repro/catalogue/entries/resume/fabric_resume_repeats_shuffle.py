from ....core.cell import Cell, Framework
from ....core.outcome import Environment, Verdict
from ....core.resume_axes import Loader
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.framework is Framework.FABRIC and cell.resumes and cell.shuffle and cell.loader is Loader.PLAIN


BUG = Bug(
    id="fabric-resume-repeats-shuffle",
    title="Fabric repeats the first epoch's order after a resume, whatever set_epoch says",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="Fabric's loader counts its own passes, and sets the sampler's epoch to that count at the start of each. "
    "The count is not saved, and overwrites the epoch that the script has set. Fabric does not document this.",
    trigger="A shuffled loader from fabric.setup_dataloaders, and a resume after the first epoch.",
    advice="Leave the loader out of setup_dataloaders: give it a DistributedSampler, call set_epoch yourself, and "
    "move each batch with fabric.to_device.",
    affected=(
        Affected("lightning"),
        Affected("pytorch-lightning"),
    ),
    onset=Onset.IN_THE_SAMPLES,
    example="framework=fabric resume=epoch_end shuffle=true",
    strikes=_strikes,
)
