from ....core.cell import Cell, Optimizer
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.joins and cell.optimizer is Optimizer.ZERO


# It is the cure of join-zero-accumulation too.
FIX = Fix(
    "a rank that has joined steps when the others do, on the gradients and settings that one of them hands over; "
    "it brings along the other fixes for Join",
    "A small all-reduce for each forward and step, and a broadcast of the shards of the ranks that have joined. "
    "Add the costs of the fixes that it brings along.",
    releases=">=2.1",
    brings=(
        "join-zero-accumulation",
        "join-zero-stale-shard",
        "join-accumulation",
        "join-comm-hook",
        "join-optimizer-state",
        "join-unused-zero-gradient",
    ),
)

BUG = Bug(
    id="join-zero-stale-shard",
    title="under Join, a rank that has run out steps its ZeRO shard on an old gradient",
    topic=Topic.JOIN,
    symptom=Verdict.MISMATCH,
    cause="A rank that has joined takes part in the all-reduce and throws the result away. ZeRO's join hook then steps "
    "that rank's shard with whatever .grad is left there, and broadcasts it. So those parameters stop training, "
    "or get one stale gradient again and again. The docstring of ZeRO's join_hook() does ask for gradients to be set "
    "before the hook runs. But DDP's hook sets none, and the example in Join's docstring combines just these two.",
    trigger="Join([ddp, zero]) with a ZeroRedundancyOptimizer, once a rank has run out of inputs.",
    advice="Give every rank the same number of steps, or use an optimizer that is not sharded.",
    affected=(Affected("torch", ">=1.11"),),
    fix=FIX,
    example="uneven_inputs=join optimizer=zero",
    strikes=_strikes,
    no_diff="torch documents that the gradients must be set before ZeRO's join hook runs. Only the script knows how it "
    "clips or unscales them",
)
