from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="shared-memory-full",
    title="shared memory is too small",
    topic=Topic.NETWORK,
    symptom=Verdict.CRASH,
    cause="NCCL and DataLoader workers pass data through /dev/shm, and could not get enough of it.",
    trigger="A container: Docker gives it 64 MB by default.",
    advice="Start the container with --shm-size=8g or --ipc=host. On Kubernetes, mount an emptyDir with medium Memory "
    "at /dev/shm.",
    links=(
        "https://github.com/NVIDIA/nccl/issues/342",
        "https://github.com/fal-ai-community/video-diffusion-speedrun/issues/2",
    ),
    signatures=(
        r"Error while creating shared memory segment",
        r"failed to extend /dev/shm/nccl",
        r"NCCL WARN Call to posix_fallocate failed",
        r"insufficient shared memory \(shm\)",
        r"workers are out of shared memory",
    ),
)
