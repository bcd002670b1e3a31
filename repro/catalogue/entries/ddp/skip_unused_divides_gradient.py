from ....core.cell import Cell, CommHook
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    if not (cell.skips_unused_buckets and traits.graph_changes and traits.optimizers == 1):
        return False
    if cell.comm_hook is not CommHook.NONE:  # a hook divides by itself, and is skipped with the sum
        return False
    if traits.backwards > 1:
        return cell.gradient_as_bucket_view or cell.skips_sync
    # Under no_sync the ranks part, which is skip-unused-no-sync.
    return cell.gradient_as_bucket_view and cell.accumulate_grad_batches > 1 and not cell.skips_sync


BUG = Bug(
    id="skip-unused-divides-gradient",
    title="skip_all_reduce_unused_params divides an accumulated gradient by the world size",
    topic=Topic.DDP,
    symptom=Verdict.MISMATCH,
    cause="The reducer divides every bucket by the world size, and only then skips the sum of an unused one. "
    "A gradient that the layer holds from an earlier backward shrinks, and the ranks can still agree on it.",
    trigger="skip_all_reduce_unused_params=True with no comm hook, and a synced backward that does not use a layer "
    "which already has a gradient: under gradient_as_bucket_view=True, or from a backward under no_sync.",
    advice="Turn skip_all_reduce_unused_params off.",
    affected=(Affected("torch", ">=2.8"),),
    example="find_unused_parameters=true skip_all_reduce_unused_params=true gradient_as_bucket_view=true buckets=many "
    "optimization=manual workload=two_losses",
    strikes=_strikes,
    no_diff="it lies in torch's C++, which a diff to the installed package cannot reach: the reducer divides a bucket "
    "before it decides to skip its sum",
)
