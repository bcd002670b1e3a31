from ....core.cell import Cell, CommHook, UnevenInputs
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    syncs_twice = (cell.accumulate_grad_batches > 1 and not cell.skips_sync) or traits.backwards > traits.optimizers
    divides_by_all = cell.uneven_inputs is UnevenInputs.JOIN or cell.comm_hook is not CommHook.NONE
    return cell.joins and divides_by_all and syncs_twice


BUG = Bug(
    id="join-accumulation",
    title="under Join, each synced backward divides the earlier micro-batches again",
    topic=Topic.JOIN,
    symptom=Verdict.MISMATCH,
    cause="DDP averages the whole of .grad in every synced backward. That leaves an earlier average as it is only if "
    "every rank holds it, and a rank that has joined sends zeros. With one rank of two gone, each further "
    "backward halves what has been accumulated.",
    trigger="Join, dividing by the initial world size, and more than one synced backward for an optimizer step.",
    advice="Run every backward of a step but the last under no_sync().",
    affected=(Affected("torch", ">=1.11"),),
    fix=Fix(
        "a rank that has joined sends what has been accumulated so far, in place of zeros",
        "Under Join, a small all-reduce for each forward, a Python hook for each parameter, and a look at the "
        "gradients that no_sync holds back. Once a rank has joined, a copy and a broadcast of those that are kept.",
        releases=">=2.1",
    ),
    example="uneven_inputs=join accumulate_grad_batches=2 optimization=manual",
    strikes=_strikes,
)
