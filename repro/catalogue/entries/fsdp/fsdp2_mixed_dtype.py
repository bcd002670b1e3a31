from ....core.cell import Cell, Precision, ShardedUnits, Strategy
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    accumulates = cell.strategy is Strategy.FSDP2 and cell.skips_sync and cell.precision is Precision.BF16
    new_in_the_last = traits.graph_changes or (cell.reduce_scatter_unused_params and traits.leaves_parameters_unused)
    return accumulates and cell.sharded_units is ShardedUnits.MODEL and new_in_the_last and traits.optimizers == 1


BUG = Bug(
    id="fsdp2-mixed-dtype",
    title="FSDP2 meets gradients of two dtypes when it accumulates in mixed precision",
    topic=Topic.FSDP,
    symptom=Verdict.CRASH,
    cause="A gradient that was kept from an unsynced micro-batch is in reduce_dtype, and one that is new in the last "
    "is in param_dtype. The unit's reduce-scatter asserts that they are alike.",
    trigger="FSDP2 with a reduce_dtype other than param_dtype, set_requires_gradient_sync(False), and a layer that "
    "only the last micro-batch uses, or that set_reduce_scatter_unused_params gives zeros, in a unit with others.",
    advice="Sync every micro-batch, or make that layer a unit of its own.",
    links=("https://github.com/pytorch/pytorch/issues/196996",),
    affected=(Affected("torch", ">=2.6,<2.15"),),
    signatures=(r"FSDP reduce-scatter expects uniform gradient dtype",),
    onset=Onset.END_OF_FIRST_BACKWARD,
    example="strategy=fsdp2 sharded_units=model precision=bf16-mixed accumulate_grad_batches=2 "
    "workload=branch_by_micro_batch",
    strikes=_strikes,
)
