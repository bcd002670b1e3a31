from ....core.cell import Cell, CommHook, UnevenInputs
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.uneven_inputs is UnevenInputs.JOIN_ACTIVE and cell.comm_hook is not CommHook.NONE


BUG = Bug(
    id="join-comm-hook",
    title="a comm hook makes Join ignore divide_by_initial_world_size=False",
    topic=Topic.JOIN,
    symptom=Verdict.MISMATCH,
    cause="The reducer divides by the number of ranks that still train only where it has no hook. DDP's docs say "
    "that dividing is up to a hook, but a hook is not told how many ranks still train. torch's own divide by the size "
    "of the group, so gradients shrink as ranks run out.",
    trigger="join(divide_by_initial_world_size=False) with a comm hook such as allreduce_hook or fp16_compress_hook.",
    advice="Drop the hook, or keep the default of dividing by the initial world size.",
    affected=(Affected("torch", ">=1.11"),),
    fix=Fix(
        "scales each bucket so that an averaging hook divides by the ranks that still train",
        "A small all-reduce for each forward.",
        releases=">=2.1",
    ),
    example="uneven_inputs=join_active comm_hook=allreduce",
    strikes=_strikes,
    no_diff="torch documents that a comm hook must do the dividing. Its own hooks cannot divide by the ranks that "
    "still train until the C++ reducer tells them that count",
)
