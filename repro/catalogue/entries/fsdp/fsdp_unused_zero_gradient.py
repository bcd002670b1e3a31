from ....core.cell import Cell, ShardedUnits
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    if not cell.reduce_scatter_unused_params or traits.differs_by_rank or traits.backwards > 1:
        return False
    if traits.graph_changes:  # a window of several micro-batches uses every branch
        return cell.accumulate_grad_batches == 1
    # A unit that never runs is left alone, except that a pipeline reduces every unit at the end of its step.
    reduces_all = cell.sharded_units is ShardedUnits.MODEL or cell.is_a_pipeline
    return traits.runs_a_layer_in_vain or (traits.leaves_parameters_unused and reduces_all)


BUG = Bug(
    id="fsdp-unused-zero-gradient",
    title="FSDP gives an unused layer a gradient of zero, so the optimizer moves it",
    topic=Topic.FSDP,
    symptom=Verdict.MISMATCH,
    cause="On one device, and under DDP, a parameter that nothing used has no gradient and is not stepped. FSDP keeps "
    "no record of use, so weight decay and momentum act on its zeros. Under FSDP2 this is documented "
    "behaviour: set_reduce_scatter_unused_params exists to give such a parameter zeros.",
    trigger="A layer that no rank uses in a step, under FSDP2 with set_reduce_scatter_unused_params(True), or in one "
    "flat parameter of FSDP1 with layers that are used.",
    advice="Under FSDP2, leave set_reduce_scatter_unused_params off where all ranks use the same layers. Under FSDP1, "
    "wrap the layer on its own. Freeze a layer that is never used.",
    affected=(Affected("torch"),),
    example="strategy=fsdp2 reduce_scatter_unused_params=true workload=branch_by_micro_batch",
    strikes=_strikes,
    no_diff="torch documents that set_reduce_scatter_unused_params gives an unused parameter zeros",
)
