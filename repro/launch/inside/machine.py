"""Questions about the stack and the machine that only a process with torch can answer."""

from __future__ import annotations

import os
import platform
import sys
import threading
from dataclasses import dataclass

from ...core.outcome import Environment
from .origins import identify
from .rank import rank_context

_USUAL_MEMORY = 16 * 2**30


@dataclass(frozen=True)
class Card:
    """A GPU as torch sees it. Before torch 2.5 it has no ``uuid``."""

    name: str
    uuid: str
    memory: int


@dataclass(frozen=True)
class Cards:
    """The visible GPUs that NCCL can use, or why there is none."""

    usable: tuple[Card, ...] = ()
    why_none: str = ""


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
        # On a machine without a driver, is_available() is enough for that. With no GPU to use, it does no harm.
        if os.waitpid(pid, 0)[1] and torch.cuda.device_count():
            return "an import initialised CUDA"
    return ""


def describe_stack() -> Environment:
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        raise RuntimeError(f"torch {torch.__version__} was built without torch.distributed")
    found = list(map(identify, ("torch", "lightning", "pytorch-lightning", "transformers", "accelerate")))
    _, lightning, pytorch_lightning, transformers, accelerate = (package.version for package in found)
    origins = tuple(package.origin for package in found if package.origin)
    frameworks = lightning, pytorch_lightning, transformers, accelerate
    python, torchdata = platform.python_version(), identify("torchdata").version
    return Environment(str(torch.__version__), *frameworks, python, origins=origins, torchdata=torchdata)


def find_cards() -> Cards:
    import torch

    if not torch.cuda.is_available():
        return Cards(why_none=_why_no_cuda())
    if not torch.distributed.is_nccl_available():
        return Cards(why_none=f"torch {torch.__version__} was built without NCCL. Install a build that has it.")
    cards = []
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        cards.append(Card(card.name, str(getattr(card, "uuid", "")), getattr(card, "total_memory", _USUAL_MEMORY)))
    return Cards(tuple(cards))


def _why_no_cuda() -> str:
    import torch

    if not (torch.version.cuda or getattr(torch.version, "hip", None)):
        return f"torch {torch.__version__} is a CPU build. Install a CUDA build."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    setting = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
    try:
        torch.cuda.init()  # is_available() swallows the driver's reason
    except Exception as error:
        return f"{error}{setting}"
    return f"torch counts no device{setting}. Check that nvidia-smi lists one."


def exercise() -> int:
    """Run a kernel and an all-reduce, and check the sum. Returns the GPU's free memory, or 0 on gloo."""
    import torch
    import torch.distributed as dist

    world = dist.get_world_size()
    ones = torch.ones(2, 2, device=rank_context().device)
    total = ones @ ones * (rank_context().rank + 1)
    dist.all_reduce(total)
    seen, wanted = float(total[0, 0]), world * (world + 1)
    if seen != wanted:
        raise RuntimeError(f"an all-reduce that should give {wanted} gave {seen:g}")
    return int(torch.cuda.mem_get_info()[0]) if rank_context().job.backend == "nccl" else 0
