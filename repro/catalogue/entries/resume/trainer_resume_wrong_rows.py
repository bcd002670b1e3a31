from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.resume_axes import Loader, Resume
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.resume is Resume.MID_EPOCH and cell.loader in (Loader.ITERABLE, Loader.BY_LENGTH)


BUG = Bug(
    id="trainer-resume-wrong-rows",
    title="the HF Trainer loses its place in a later epoch under group_by_length or in a stream",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="The sampler of group_by_length draws from the global generator, which is restored only after the order is "
    "drawn. And an epoch of a finite IterableDataset is taken to be max_steps long, so the resume skips past its end "
    "and starts over. transformers documents neither.",
    trigger="A resume within an epoch after the first, with group_by_length or a finite IterableDataset.",
    advice="Resume only from the end of an epoch, or use a dataset that has a length with the default sampler.",
    links=("https://github.com/huggingface/transformers/issues/33544",),
    affected=(Affected("transformers"),),
    onset=Onset.IN_THE_SAMPLES,
    example="framework=hf_trainer resume=mid_epoch loader=by_length",
    strikes=_strikes,
)
