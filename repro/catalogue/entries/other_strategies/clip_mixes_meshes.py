from ....core.outcome import Verdict
from ...entry import Affected, Bug, Topic

BUG = Bug(
    id="clip-mixes-meshes",
    title="clip_grad_norm_ fails on a model that is only partly tensor parallel",
    topic=Topic.OTHER_STRATEGIES,
    symptom=Verdict.CRASH,
    cause="torch's clipping groups gradients by device and dtype only. So one operation gets plain tensors and "
    "DTensors, or DTensors of different meshes. Its documentation does not mention DTensors.",
    trigger="torch.nn.utils.clip_grad_norm_, and a tensor-parallel plan that leaves some layers out, with or without "
    "FSDP2. foreach=False does not help.",
    advice="Group the parameters by their device_mesh, with the plain ones as one more group. Take "
    "torch.nn.utils.get_total_norm of each group's gradients, and full_tensor() of a result that is a DTensor. Then "
    "call clip_grads_with_norm_ on each group, with the norm of those norms.",
    links=(
        "https://github.com/pytorch/pytorch/issues/180346",
        "https://github.com/meta-pytorch/torchtune/issues/2420",
        "https://github.com/huggingface/accelerate/pull/4219",
    ),
    affected=(Affected("torch"),),
    signatures=(r"got mixed torch\.Tensor and DTensor", r"All operands in aten\.\S+ must have the same mesh"),
    clues=(r"clip_grad\.py|aten\._foreach_norm",),
    overrules=("plain-tensor-meets-dtensor", "sharded-weight-used"),
)
