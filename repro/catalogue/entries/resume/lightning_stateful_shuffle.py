from ....core.cell import Cell, Framework
from ....core.outcome import Environment, Verdict
from ....core.resume_axes import Loader
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    wraps = cell.framework in (Framework.LIGHTNING, Framework.FABRIC)
    return wraps and cell.loader is Loader.STATEFUL and cell.shuffle


BUG = Bug(
    id="lightning-stateful-shuffle",
    title="Lightning and Fabric lose the order of a shuffled StatefulDataLoader in a resume",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="They do not know torchdata's RandomSampler, so they wrap it to share it out, and the wrapper hides its "
    "state from the loader. The place in the epoch is restored, in another order. Lightning does not document this.",
    trigger="StatefulDataLoader(shuffle=True) under a distributed strategy, with the sampler that Lightning or Fabric "
    "adds.",
    advice="Give the loader torchdata's StatefulDistributedSampler yourself, in place of shuffle=True. With workers "
    "in the Trainer, also call its set_epoch(self.trainer.fit_loop.epoch_progress.current.processed) in "
    "train_dataloader.",
    affected=(
        Affected("lightning", ">=2.2"),
        Affected("pytorch-lightning", ">=2.2"),
    ),
    onset=Onset.IN_THE_SAMPLES,
    example="framework=lightning resume=mid_epoch loader=stateful shuffle=true",
    strikes=_strikes,
)
