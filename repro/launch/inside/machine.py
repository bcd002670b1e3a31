"""Questions about the stack and the machine that only a process with torch can answer."""

from __future__ import annotations

import os
import platform
import sys
import threading
from importlib import metadata

from ...outcome import Environment


def fork_hazard() -> str:
    """Why a fork of this process would not be a sound rank, or the empty string."""
    if sys.platform != "linux":
        return f"forking after loading torch is not safe on {platform.system()}"
    threads = [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]
    if threads:
        return f"an import started a thread ({threads[0]})"
    torch = sys.modules.get("torch")
    if torch and hasattr(torch._C, "_cuda_isInBadFork"):
        # Merely counting GPUs can start the driver, and only a forked child is told that it did.
        pid = os.fork()
        if pid == 0:
            os._exit(int(torch._C._cuda_isInBadFork()))
        if os.waitpid(pid, 0)[1]:
            return "an import initialised CUDA"
    return ""


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe() -> tuple[Environment, list[tuple[str, str]]]:
    """The stack, and the name and UUID of each visible GPU that NCCL can use."""
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        raise RuntimeError(f"torch {torch.__version__} was built without torch.distributed")
    count = torch.cuda.device_count() if torch.cuda.is_available() and dist.is_nccl_available() else 0
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    versions = map(_version, ("lightning", "pytorch-lightning", "transformers", "accelerate"))
    lightning, pytorch_lightning, transformers, accelerate = versions
    stack = Environment(
        str(torch.__version__), lightning, pytorch_lightning, transformers, accelerate, platform.python_version()
    )
    return stack, [(gpu.name, str(getattr(gpu, "uuid", ""))) for gpu in gpus]
