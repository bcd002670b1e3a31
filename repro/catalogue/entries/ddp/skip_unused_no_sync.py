from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.skips_unused_buckets and cell.skips_sync and traits.graph_changes and traits.backwards == 1


BUG = Bug(
    id="skip-unused-no-sync",
    title="skip_all_reduce_unused_params never syncs a layer that was used under no_sync",
    topic=Topic.DDP,
    symptom=Verdict.MISMATCH,
    cause="The reducer takes a bucket for unused by the last forward alone, and not by the whole window. The gradient "
    "that earlier micro-batches left in it stays each rank's own, and the ranks drift apart.",
    trigger="skip_all_reduce_unused_params=True with accumulation under no_sync, and a layer that the window's last "
    "micro-batch does not use.",
    advice="Turn skip_all_reduce_unused_params off.",
    affected=(Affected("torch", ">=2.8"),),
    example="find_unused_parameters=true skip_all_reduce_unused_params=true buckets=many "
    "accumulate_grad_batches=2 workload=branch_by_micro_batch",
    strikes=_strikes,
    no_diff="it lies in torch's C++, which a diff to the installed package cannot reach: the reducer judges a bucket "
    "by the last forward, and not by the whole window",
)
