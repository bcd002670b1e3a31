from ....core.cell import Cell, CommHook, Framework
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    rebuilds = (cell.static_graph or not cell.find_unused_parameters) and not traits.gradients_come_in_order
    return cell.comm_hook is CommHook.POWER_SGD and cell.framework is Framework.TORCH and cell.uses_reducer and rebuilds


BUG = Bug(
    id="power-sgd-resume-buckets",
    title="PowerSGD adds its saved errors to the wrong gradients after a resume",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="The hook keeps its errors by place in the bucket. DDP orders its buckets anew after the first step, which "
    "is why the hook refuses to start before the second. A loaded state is past that start, and meets a new DDP's "
    "first order. torch's recipe for saving the hook does not mention this.",
    trigger="A loaded PowerSGDState, and a DDP that rebuilds its buckets, as it does without find_unused_parameters.",
    advice="Run one forward and backward through the new DDP before you load the hook's state, and clear the "
    "gradients.",
    affected=(Affected("torch", ">=1.13"),),
    onset=Onset.IN_THE_HOOK,
    example="comm_hook=power_sgd resume=mid_epoch",
    strikes=_strikes,
)
