from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="nccl-not-built",
    title="this build of torch has no NCCL",
    topic=Topic.NETWORK,
    symptom=Verdict.CRASH,
    cause="NCCL comes only with the GPU builds of torch for Linux.",
    trigger="The nccl backend on Windows or macOS, or with a CPU build.",
    advice="Pass backend='gloo' to init_process_group (Lightning: DDPStrategy(process_group_backend='gloo')), or "
    "install a CUDA build on Linux.",
    links=("https://github.com/fishaudio/fish-diffusion/issues/2",),
    signatures=(r"Distributed package doesn't have NCCL built in",),
)
