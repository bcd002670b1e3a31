from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="no-gpu-visible",
    title="the process sees no GPU",
    topic=Topic.DEVICES,
    symptom=Verdict.CRASH,
    cause="The script asks for NCCL or CUDA, and CUDA finds no device that it can use.",
    trigger="CUDA_VISIBLE_DEVICES names no GPU of this node, the container or the job was given none, or the driver is "
    "too old for this build of torch.",
    advice="Run nvidia-smi and print torch.cuda.is_available() from the same launch script. Correct "
    "CUDA_VISIBLE_DEVICES, ask for GPUs (docker --gpus, Slurm's --gres), or install a torch that fits the "
    "driver. Without a GPU, use the gloo backend.",
    links=("https://github.com/hkchengrex/STCN/issues/14", "https://github.com/OptimalScale/LMFlow/issues/143"),
    signatures=(r"ProcessGroupNCCL is only supported with GPUs", r"No CUDA GPUs are available"),
)
