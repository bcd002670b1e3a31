from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="plain-tensor-meets-dtensor",
    title="an operation gets both a DTensor and a plain tensor",
    topic=Topic.FSDP,
    symptom=Verdict.CRASH,
    cause="A plain tensor does not say how it is laid out over the ranks, so torch will not combine it with a DTensor.",
    trigger="Under tensor parallelism: a mask, a table of positions, a buffer or a parameter that the plan leaves out.",
    advice="The plain tensor must be a DTensor too: DTensor.from_local(tensor, mesh, [Replicate()]) if every rank "
    "holds all of it, or distribute_tensor to shard it. Or take the other operand out with full_tensor().",
    links=("https://github.com/intel/torch-xpu-ops/issues/1555",),
    signatures=(r"got mixed torch\.Tensor and DTensor",),
)
