from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic
from ..collectives import collective_mismatch


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.joins and cell.uses_reducer and cell.static_graph and cell.find_unused_parameters


BUG = Bug(
    id="join-static-graph-search",
    title="Join hangs with static_graph and find_unused_parameters together",
    topic=Topic.JOIN,
    symptom=Verdict.HANG,
    cause="Once a static graph is learnt, the ranks that train stop all-reducing their map of used parameters. A rank "
    "that has joined looks only at find_unused_parameters, and goes on sending it.",
    trigger="Join with both static_graph=True and find_unused_parameters=True, once a rank has run out of inputs.",
    advice="Drop find_unused_parameters, which static_graph does not need.",
    affected=(Affected("torch", ">=1.11"),),
    or_else=(Verdict.CRASH,),
    signatures=collective_mismatch.BUG.signatures,
    clues=(r"_match_unused_params_allreduce",),
    onset=Onset.NEXT_FORWARD,
    example="uneven_inputs=join find_unused_parameters=true static_graph=true",
    strikes=_strikes,
)
