from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.uses_reducer and traits.sparse_layer_gets_dense_gradient


BUG = Bug(
    id="sparse-weight-tied",
    title="DDP crashes on a sparse embedding whose weight is tied to a dense layer",
    topic=Topic.DDP,
    symptom=Verdict.CRASH,
    cause="DDP expects a sparse gradient of every embedding that has sparse=True. The other layer adds a dense one, "
    "and the sum is dense. One device trains such a model, and torch does not document that DDP cannot.",
    trigger="An embedding with sparse=True whose weight is also that of a linear layer, such as the output head.",
    advice="Use sparse=False: the gradient is dense anyway.",
    affected=(Affected("torch", ">=1.11"),),
    onset=Onset.FIRST_BACKWARD,
    signatures=(r"Expected variable to have sparse gradient",),
    example="workload=graph.sparse.tied1_1",
    strikes=_strikes,
    no_diff="it comes from a setting of your own script: such a weight needs sparse=False",
)
