from ....core.cell import Cell, Precision, ShardedUnits, Strategy
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    accumulates = (
        cell.strategy is Strategy.FSDP2 and (cell.skips_sync or cell.is_a_pipeline) and cell.precision is Precision.BF16
    )
    return accumulates and cell.sharded_units is ShardedUnits.LAYER and traits.leaves_parameters_unused


BUG = Bug(
    id="fsdp2-never-gathered",
    title="FSDP2 crashes on a unit that has not run yet when it accumulates in mixed precision",
    topic=Topic.FSDP,
    symptom=Verdict.CRASH,
    cause="After an unsynced backward, every unit casts its gradients to reduce_dtype. One that has never been "
    "gathered has no unsharded parameter to look at, and only the synced path allows for that.",
    trigger="FSDP2 with a reduce_dtype, set_requires_gradient_sync(False), and a unit that the first micro-batch does "
    "not run.",
    advice="Sync every micro-batch, or leave that layer in its parent's unit.",
    links=("https://github.com/pytorch/pytorch/pull/194058",),
    affected=(Affected("torch", ">=2.6,<2.15"),),
    signatures=(r"FSDPParam' object has no attribute '_unsharded_param",),
    onset=Onset.BEFORE_ANY_SYNC,
    example="strategy=fsdp2 precision=bf16-mixed workload=unused_branch accumulate_grad_batches=2",
    strikes=_strikes,
)
