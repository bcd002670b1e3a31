from ....core.cell import Cell, Strategy
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    if cell.strategy is not Strategy.HSDP or not cell.skips_sync or cell.reduce_scatter_unused_params:
        return False
    return traits.graph_changes and traits.backwards == 1


BUG = Bug(
    id="hsdp-skipped-unit",
    title="HSDP loses the gradient of a unit that the last micro-batch skips",
    topic=Topic.FSDP,
    symptom=Verdict.MISMATCH,
    cause="With the all-reduce put off, a unit keeps its partial sum until its next synced backward. If the window's "
    "last micro-batch does not run the unit, nothing sends that sum: the step has no gradient for it, and the "
    "sum leaks into a later step.",
    trigger="HSDP with set_requires_all_reduce(False), and a layer that only an earlier micro-batch of the window "
    "uses.",
    advice="Accumulate with set_requires_gradient_sync(False), or run every unit in the last micro-batch.",
    affected=(Affected("torch", ">=2.6,<2.15"),),
    fix=Fix(
        "a parameter that has a partial sum takes part in each reduction until that is sent",
        "A reduce-scatter of zeros for each unit that is skipped after it was used.",
    ),
    example="strategy=hsdp world_size=4 accumulate_grad_batches=2 workload=branch_by_micro_batch",
    strikes=_strikes,
)
