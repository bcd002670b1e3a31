from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="driver-too-old",
    title="the NVIDIA driver is older than the CUDA in use",
    topic=Topic.DEVICES,
    symptom=Verdict.CRASH,
    cause="torch and NCCL bring their own CUDA runtime, which needs a driver at least as recent.",
    trigger="A build for a newer CUDA than nvidia-smi shows, or a container started without its GPUs.",
    advice="Update the driver, or install torch and NCCL built for the CUDA version that nvidia-smi shows. Start a "
    "container with --gpus all.",
    links=("https://github.com/NVIDIA/nvidia-docker/issues/400", "https://github.com/InternLM/lmdeploy/issues/1267"),
    signatures=(
        r"CUDA driver version is insufficient for CUDA runtime version",
        r"Error: The NVIDIA driver on your system is too old",
    ),
)
