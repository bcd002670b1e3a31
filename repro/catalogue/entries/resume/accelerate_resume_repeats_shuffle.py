from ....core.cell import Cell, Framework
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.framework is Framework.ACCELERATE and cell.resumes and cell.shuffle


BUG = Bug(
    id="accelerate-resume-repeats-shuffle",
    title="accelerate repeats the first epoch's order after load_state",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="On several processes, a prepared loader shuffles with a generator of its own. save_state keeps neither "
    "that nor the loader's count of epochs, also with use_stateful_dataloader. accelerate does not document this.",
    trigger="A shuffled loader from accelerator.prepare, and load_state after the first epoch.",
    advice="Use DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0), and call loader.set_epoch(epoch) "
    "before each epoch.",
    links=(
        "https://github.com/huggingface/accelerate/issues/2016",
        "https://github.com/huggingface/accelerate/pull/4012",
    ),
    affected=(Affected("accelerate"),),
    onset=Onset.IN_THE_SAMPLES,
    example="framework=accelerate resume=epoch_end shuffle=true",
    strikes=_strikes,
)
