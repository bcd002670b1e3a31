from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.resume_axes import Saving
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.saving is Saving.DCP and traits.optimizer_state_is_partial


BUG = Bug(
    id="dcp-misses-optimizer-state",
    title="a distributed checkpoint does not load if a layer has had no gradient yet",
    topic=Topic.RESUME,
    symptom=Verdict.CRASH,
    cause="The checkpoint has no optimizer state for such a layer. To load, get_state_dict steps the new optimizer on "
    "zero gradients, which gives every parameter a state, and dcp.load then misses those keys. torch does not "
    "document this.",
    trigger="torch.distributed.checkpoint with get_state_dict, an optimizer that has state, and a trainable layer "
    "that was unused until the save.",
    advice="Freeze the unused layer, or leave it out of the optimizer. DefaultLoadPlanner(allow_partial_load=True) "
    "loads, but leaves that layer the state of the extra step.",
    links=("https://github.com/pytorch/pytorch/issues/164929",),
    affected=(Affected("torch", ">=2.3"),),
    onset=Onset.AT_THE_LOAD,
    signatures=(r"Missing key in checkpoint state_dict: \S*state\.\S+\.(momentum_buffer|step|exp_avg)",),
    example="resume=mid_epoch saving=dcp workload=unused_branch find_unused_parameters=true",
    strikes=_strikes,
)
