from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="shard-local-scale",
    title="each rank scales its shard of the gradient by a number of its own",
    topic=Topic.FSDP,
    symptom=Verdict.MISMATCH,
    cause="A rank holds only a slice of the gradient. Scaling the slices differently turns the whole gradient, "
    "and no rank notices, because none has a copy of another's slice.",
    trigger="Clipping by the norm of a rank's own shards or stage, or dividing by its own count after the backward.",
    advice="Clip with torch.nn.utils.clip_grad_norm_ under FSDP2, and with the wrapper's own clip_grad_norm_ under "
    "FSDP1. By hand, all-reduce the squared norm over the ranks that hold one model between them. All-reduce any "
    "count that you divide by.",
    links=("https://github.com/pytorch/pytorch/issues/72548",),
)
