from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="collective-drops-gradients",
    title="a collective in the loss drops gradients",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="The collectives of torch.distributed are not differentiable. The loss depends on the other ranks' values, "
    "but its gradient never reaches them, and DDP's average comes out too small or lacks terms.",
    trigger="all_gather or all_reduce of a tensor that requires a gradient, with the result used in the loss.",
    advice="Use torch.distributed.nn.functional.all_gather or all_reduce (in Lightning, sync_grads=True), or a "
    "Function whose backward all-reduces. To log a loss, reduce a detached clone.",
    links=("https://github.com/ShiqiYu/OpenGait/issues/36",),
)
