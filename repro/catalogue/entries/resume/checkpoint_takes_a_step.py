from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="checkpoint-takes-a-step",
    title="get_state_dict steps an optimizer that has no state yet",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="To give every parameter a state, torch.distributed.checkpoint steps the optimizer on zero gradients. "
    "Adam's bias correction is then one step ahead.",
    trigger="get_state_dict or get_optimizer_state_dict is called before the first step, and no checkpoint is "
    "loaded over the result.",
    advice="Call it only when there is a checkpoint to load, and save only after the first step. Or call "
    "optimizer.state.clear() afterwards.",
    links=("https://github.com/pytorch/pytorch/issues/164929",),
)
