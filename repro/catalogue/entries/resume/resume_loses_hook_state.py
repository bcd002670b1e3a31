from ....core.cell import Cell, CommHook, Framework
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.comm_hook is CommHook.POWER_SGD and cell.framework is not Framework.TORCH


BUG = Bug(
    id="resume-loses-hook-state",
    title="a framework's checkpoint leaves out the state of a comm hook",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="PowerSGD carries what it could not send over to the next step. Lightning, Fabric and accelerate save none "
    "of that, so a resumed run drops it, and sends whole gradients again until start_powerSGD_iter. torch documents "
    "that the state must be saved.",
    trigger="A comm hook that has a state, such as PowerSGD, and a resume from the framework's own checkpoint.",
    advice="Save the hook's state on every rank beside the checkpoint, and see power-sgd-resume-buckets for how to "
    "load it.",
    affected=(Affected("torch", ">=1.13"),),
    onset=Onset.IN_THE_HOOK,
    example="framework=lightning comm_hook=power_sgd resume=epoch_end",
    strikes=_strikes,
    no_diff="the frameworks do not know a hook's state, so the script must save it",
)
