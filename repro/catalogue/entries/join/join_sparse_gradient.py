from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.joins and cell.uses_reducer and cell.static_graph and traits.sparse


BUG = Bug(
    id="join-sparse-gradient",
    title="Join crashes on a sparse gradient if a rank runs out early",
    topic=Topic.JOIN,
    symptom=Verdict.CRASH,
    cause="A rank that has joined imitates each bucket with zeros of its shape. Once DDP has rebuilt its buckets, that "
    "of a sparse gradient has no tensor until the next backward, which this rank never runs.",
    trigger="Join with an embedding that has sparse=True, and a rank that runs out before DDP rebuilds its buckets: "
    "after one step, or after two under static_graph.",
    advice="Build the embedding with sparse=False, or give every rank the same number of steps.",
    affected=(Affected("torch", ">=1.11"),),
    signatures=(r"Expected a proper Tensor but got None", r"!bucket\.lengths\.empty\(\) INTERNAL ASSERT FAILED"),
    clues=(r"_get_zeros_like_grad_buckets",),
    onset=Onset.END_OF_FIRST_BACKWARD,
    example="uneven_inputs=join static_graph=true workload=sparse_embedding",
    strikes=_strikes,
    no_diff="it lies in torch's C++, which a diff to the installed package cannot reach: the reducer makes zeros like "
    "a bucket's tensor that is not there yet",
)
