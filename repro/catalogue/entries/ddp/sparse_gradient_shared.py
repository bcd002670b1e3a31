from ....core.cell import Cell, Precision, Strategy
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    in_fp32 = cell.precision is Precision.FP32
    shared = traits.shares_a_sparse_gradient if in_fp32 else traits.shares_a_sparse_gradient_under_autocast
    # A second micro-batch is added to the first in new memory, before anything is divided.
    return shared and not cell.skips_sync and cell.strategy is Strategy.DDP and cell.replicas > 1


BUG = Bug(
    id="sparse-gradient-shared",
    title="a branch that is added to a sparse embedding gets its gradient divided by the ranks",
    topic=Topic.DDP,
    symptom=Verdict.MISMATCH,
    cause="DDP divides a sparse gradient by the world size in place. Its values can share their memory with the "
    "gradient that another branch has yet to use, which is then divided twice. torch does not document this.",
    trigger="The output of nn.Embedding(sparse=True) is added to that of another trained layer, under DDP.",
    advice="Give the sparse embedding a gradient of its own, as in other + table(ids) * 1.0, or use sparse=False.",
    links=("https://github.com/pytorch/pytorch/pull/34904",),
    affected=(Affected("torch", ">=1.11"),),
    fix=Fix(
        "a sparse gradient is copied before DDP divides it",
        "One copy of each sparse gradient in each backward.",
    ),
    example="workload=sparse_sum",
    strikes=_strikes,
    no_diff="it lies in torch's C++, which a diff to the installed package cannot reach: mark_variable_ready_sparse "
    "divides in place",
)
