from ....core.cell import Cell, Compile
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.compile is not Compile.NONE and traits.returns_an_unused_output


BUG = Bug(
    id="compile-unused-output",
    title="a compiled model gives zero gradients to the layers behind an output that no loss uses",
    topic=Topic.COMPILE,
    symptom=Verdict.MISMATCH,
    cause="One compiled graph has one backward for all its outputs, and takes zeros for those that get no gradient. "
    "The layers behind them then have a gradient of zero in place of none, so momentum and weight decay move them. "
    "One device does the same when it compiles, and torch does not document it.",
    trigger="torch.compile, and a forward that also returns a value, such as the logits of a second head, that no "
    "loss uses.",
    advice="Detach that output before you return it, or freeze its layers.",
    affected=(Affected("torch", ">=2.4"),),
    example="compile=ddp_optimizer workload=graph.linear0.out1.linear0",
    strikes=_strikes,
)
