from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    searches = cell.uses_reducer and (cell.find_unused_parameters or cell.static_graph)
    return searches and traits.sparse_layer_gets_no_gradient


BUG = Bug(
    id="sparse-gradient-missing",
    title="the search for unused parameters crashes on an unused sparse embedding",
    topic=Topic.DDP,
    symptom=Verdict.CRASH,
    cause="DDP sends zeros for a dense parameter that got no gradient, but has nothing to send for a sparse one. "
    "torch does not document this.",
    trigger="An embedding with sparse=True that a backward does not reach, with find_unused_parameters or "
    "static_graph.",
    advice="Look up at least one row in every forward, as in output + 0 * self.table(ids[:1]).sum(), or use "
    "sparse=False.",
    affected=(Affected("torch", ">=1.11"),),
    onset=Onset.FIRST_BACKWARD,
    signatures=(r"Expected sparse gradient to be defined",),
    example="find_unused_parameters=true workload=graph.sparse.linear0",
    strikes=_strikes,
    no_diff="it lies in torch's C++, which a diff to the installed package cannot reach: mark_variable_ready_sparse "
    "demands a gradient",
)
