from ....core.cell import Cell, Compile
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    only_under_no_sync = cell.skips_sync and traits.graph_changes and traits.backwards == 1
    return cell.compile is Compile.PYTHON_REDUCER and (only_under_no_sync or traits.differs_by_rank)


BUG = Bug(
    id="python-reducer-unused",
    title="DDP's Python reducer ignores find_unused_parameters",
    topic=Topic.COMPILE,
    symptom=Verdict.MISMATCH,
    cause="It all-reduces a gradient as it arrives in a synced backward, and does nothing else. A layer that was used "
    "only under no_sync is never synced, and layers that only some ranks use are averaged with each other.",
    trigger='torch._dynamo.config.optimize_ddp = "python_reducer", and a layer that only some micro-batches or ranks '
    "use.",
    advice="Leave optimize_ddp as it is.",
    affected=(Affected("torch", ">=2.7"),),
    example="compile=python_reducer find_unused_parameters=true workload=branch_by_rank",
    strikes=_strikes,
    no_diff="no change to upstream's source has been proven. That reducer has no step at the end of the backward, "
    "where the ranks could agree on what was used",
)
