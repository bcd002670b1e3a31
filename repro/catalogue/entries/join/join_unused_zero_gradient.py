from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    searches = cell.uses_reducer and (cell.find_unused_parameters or cell.static_graph)
    only_its_own = traits.differs_by_rank and cell.world_size == 2
    by_step = traits.graph_changes and traits.backwards == 1 and cell.accumulate_grad_batches == 1
    return cell.joins and searches and (only_its_own or by_step)


BUG = Bug(
    id="join-unused-zero-gradient",
    title="under Join, a layer that no rank uses any more gets a gradient of zero",
    topic=Topic.JOIN,
    symptom=Verdict.MISMATCH,
    cause="A rank that has joined keeps sending the map of used parameters that it last held. So a layer that is no "
    "longer used counts as used, and weight decay and momentum move it.",
    trigger="Join with find_unused_parameters=True or static_graph=True, and a layer that only the rank which has run "
    "out was using.",
    advice="Give every rank the same number of steps.",
    affected=(Affected("torch", ">=1.11"),),
    fix=Fix(
        "a rank that has joined reports no parameter as used; under static_graph, the zeros are set back to None",
        "A small all-reduce when the block ends; with static_graph, one for each forward and a hook on each parameter.",
    ),
    example="uneven_inputs=join find_unused_parameters=true workload=branch_by_rank",
    strikes=_strikes,
)
