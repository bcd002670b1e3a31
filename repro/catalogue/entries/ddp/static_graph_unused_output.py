from ....core.cell import Cell, Framework
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    sees_it = cell.framework is not Framework.LIGHTNING  # there DDP wraps training_step, which returns the loss alone
    return cell.uses_reducer and cell.static_graph and sees_it and traits.returns_an_unused_output


BUG = Bug(
    id="static-graph-unused-output",
    title="static_graph crashes on an output that the loss does not use",
    topic=Topic.DDP,
    symptom=Verdict.CRASH,
    cause="In the first step DDP sends a backward through every output, so it learns to wait for the parameters "
    "behind an unused one. Later steps never reach them, which it takes for a graph that has changed. Its docs say "
    "that static_graph supports unused parameters, and name no such limit.",
    trigger="static_graph=True, and a forward that also returns a value, such as the logits of a second head, that no "
    "loss uses.",
    advice="Detach that output before you return it, or use find_unused_parameters=True in place of static_graph.",
    affected=(Affected("torch", ">=1.11"),),
    onset=Onset.NEXT_FORWARD,
    also_raises=(r"training graph has changed in this iteration",),
    example="static_graph=true workload=graph.linear0.out1.linear0",
    strikes=_strikes,
)
