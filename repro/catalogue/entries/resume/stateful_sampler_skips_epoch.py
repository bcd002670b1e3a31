from ....core.cell import Cell, Framework
from ....core.outcome import Environment, Verdict
from ....core.resume_axes import Loader, Resume
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    at_the_end = cell.resume is Resume.EPOCH_END and cell.loader is Loader.STATEFUL
    return cell.framework is Framework.TORCH and at_the_end and not cell.workers


BUG = Bug(
    id="stateful-sampler-skips-epoch",
    title="StatefulDistributedSampler skips the epoch after a save at an epoch's end",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="The sampler keeps the place that was loaded until it is first read. The loader sees that the saved pass "
    "had ended, and starts another without reading it, so the new epoch begins at its end. torchdata does not "
    "document this.",
    trigger="A StatefulDataLoader without workers, a StatefulDistributedSampler, and a state_dict from after an "
    "epoch's loop.",
    advice="Do not load the loader's state from a checkpoint at the end of an epoch: set_epoch is enough there.",
    links=("https://github.com/meta-pytorch/data/issues/1513",),
    affected=(Affected("torchdata"),),
    onset=Onset.IN_THE_SAMPLES,
    example="resume=epoch_end loader=stateful",
    strikes=_strikes,
)
