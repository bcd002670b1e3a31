from ....core.cell import Cell, Checkpointing, ShardedUnits, Strategy
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    own_unit = cell.strategy is not Strategy.DDP and cell.sharded_units is ShardedUnits.LAYER
    return own_unit and cell.checkpointing is Checkpointing.REENTRANT and traits.checkpoints_a_parameter_twice


BUG = Bug(
    id="fsdp2-checkpointed-twice",
    title="FSDP2 loses a gradient of a unit that runs in two reentrant checkpoints",
    topic=Topic.FSDP,
    symptom=Verdict.MISMATCH,
    cause="The unit reduces its gradient after the first recomputation. For the second it gathers its weights again, "
    "but sets no hook to reduce and reshard, and at the end of backward it counts as done. So the step lacks that "
    "gradient, and the next forward runs on the gathered weights from before the step.",
    trigger="FSDP2 or HSDP, and a unit inside a block that runs twice under checkpoint(use_reentrant=True). In "
    "torch 2.8 the weights are not gathered again, and backward raises.",
    advice="Pass use_reentrant=False to checkpoint(), or leave that block in the root's unit.",
    affected=(Affected("torch", ">=2.12"),),
    example="strategy=fsdp2 workload=shared_block checkpointing=reentrant",
    strikes=_strikes,
)
