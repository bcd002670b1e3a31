from ...core.outcome import Verdict
from ..entry import Bug, Subject

BUG = Bug(
    id="plain-tensor-meets-dtensor",
    title="an operation gets both a DTensor and a plain tensor",
    symptom=Verdict.CRASH,
    topic=Subject.FSDP,
    cause="A plain tensor does not say how it is laid out over the ranks, so torch will not combine it with a DTensor.",
    trigger="Under tensor parallelism: a mask, a table of positions, a buffer or a parameter that the plan leaves out.",
    advice="The plain tensor must be a DTensor too: DTensor.from_local(tensor, mesh, [Replicate()]) if every rank "
    "holds all of it, or distribute_tensor to shard it. Or take the other operand out with full_tensor().",
    links=("https://github.com/intel/torch-xpu-ops/issues/1555",),
    signatures=(r"got mixed torch\.Tensor and DTensor",),
)
