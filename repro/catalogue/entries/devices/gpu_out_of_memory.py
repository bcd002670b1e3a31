from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="gpu-out-of-memory",
    title="a GPU is out of memory",
    topic=Topic.DEVICES,
    symptom=Verdict.CRASH,
    cause="Under DDP each GPU holds the whole model, its gradients and the optimizer's state, beside its batch's "
    "activations. More GPUs do not lessen that.",
    trigger="A batch or model that is too large, another job on the GPU, or all ranks putting something on GPU 0.",
    advice="Use smaller micro-batches with accumulation, activation checkpointing, bfloat16 or FSDP. If only GPU 0 is "
    "full, call torch.cuda.set_device first and load checkpoints with map_location='cpu'.",
    links=("https://github.com/NVIDIA/apex/issues/222", "https://github.com/lucidrains/imagen-pytorch/pull/132"),
    signatures=(
        r"(CUDA|HIP) out of memory\. Tried to allocate",
        r"OutOfMemoryError: (CUDA|HIP) out of memory",
        r"CUDA error: out of memory",
        r"Cuda failure (\d+ )?'out of memory'",
    ),
)
