from ....core.cell import Cell, Framework
from ....core.outcome import Environment, Verdict
from ....core.resume_axes import Loader, Resume
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    between_epochs = cell.resume in (Resume.EPOCH_END, Resume.LAST_BATCH) and cell.loader is Loader.PLAIN
    return cell.framework is Framework.LIGHTNING and between_epochs and cell.shuffle and cell.workers > 0


BUG = Bug(
    id="lightning-resume-repeats-shuffle",
    title="with workers, Lightning repeats the first epoch's order after a resume",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="Lightning starts the loader before it calls set_epoch. Workers read ahead, so the sampler has drawn its "
    "order for epoch 0 by then. Lightning does not document this.",
    trigger="A resume in the Trainer, with a shuffled loader that has workers.",
    advice="Build the DistributedSampler in train_dataloader, and call its "
    "set_epoch(self.trainer.fit_loop.epoch_progress.current.processed) there: current_epoch is still the one before.",
    links=("https://github.com/Lightning-AI/pytorch-lightning/issues/21938",),
    affected=(
        Affected("lightning", ">=2.2"),
        Affected("pytorch-lightning", ">=2.2"),
    ),
    onset=Onset.IN_THE_SAMPLES,
    example="framework=lightning resume=epoch_end shuffle=true workers=1",
    strikes=_strikes,
)
