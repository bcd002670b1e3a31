from ....core.cell import Buckets, Cell, CommHook
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    # The search for unused parameters has an all-reduce of its own.
    several = cell.buckets is Buckets.MANY or (cell.find_unused_parameters and not cell.static_graph)
    return cell.comm_hook is CommHook.POWER_SGD and several and stack.backend == "gloo"


BUG = Bug(
    id="power-sgd-gloo-hang",
    title="PowerSGD hangs on gloo with several buckets",
    topic=Topic.DDP,
    symptom=Verdict.HANG,
    cause="The hook starts further all-reduces in the callbacks of its first, and waits for them there. gloo runs "
    "those callbacks on its own few threads, in an order that differs between ranks. torch's docs do not limit the "
    "hook to NCCL.",
    trigger="powerSGD_hook on gloo, with gradients that fill more than one bucket, or with find_unused_parameters.",
    advice="Use NCCL, or a bucket_cap_mb that holds the whole model.",
    affected=(Affected("torch", ">=1.13"),),
    or_else=(Verdict.CRASH, Verdict.MISMATCH),
    also_raises=(r"mismatched collectives",),
    example="comm_hook=power_sgd buckets=many resume=mid_epoch",
    strikes=_strikes,
)
