"""Tries the backend before any cell, so that a broken driver or NCCL is never reported as DDP's crash."""

from __future__ import annotations

import re

from ..core.errors import BackendBroken
from ..core.outcome import Ending
from ..core.text import shortened
from . import devices
from .inside.job import Named
from .launcher import PREFLIGHT_VARIABLE, Launch, Launcher, preflight_seconds

_MOST_WARNINGS = 4
_LONGEST_REASON = 1500

_MORE_SHARED_MEMORY = "Give the container more shared memory: docker run --shm-size=1g."
# What the failure says, and what to do about it. The first that fits is given.
_NEXT_STEPS = (
    (
        r"no kernel image|not compatible with the current PyTorch",
        "This torch has no kernels for this GPU. Install a build that has.",
    ),
    (
        r"driver.*(too old|insufficient)|unsupported PTX",
        "Update the NVIDIA driver, or install a torch that is built for the CUDA version that nvidia-smi shows.",
    ),
    (r"out of memory", "Free the GPU's memory, or choose another GPU with CUDA_VISIBLE_DEVICES."),
    (
        r"Duplicate GPU|busy or unavailable",
        "Ranks cannot share a GPU here. Give each rank its own, with CUDA_VISIBLE_DEVICES or a smaller world_size.",
    ),
    (r"/dev/shm", _MORE_SHARED_MEMORY),
)
_AFTER_A_HANG = (
    "Try NCCL_P2P_DISABLE=1, and NCCL_DEBUG=INFO for NCCL's own account. Between nodes, set NCCL_SOCKET_IFNAME. "
    f"If this machine is only slow to start CUDA, raise {PREFLIGHT_VARIABLE}."
)
_OTHERWISE = "Check that nvidia-smi works, and run again with NCCL_DEBUG=INFO for NCCL's own account."


def preflight(launcher: Launcher, largest_world: int = 2) -> None:
    """Raises ``BackendBroken`` unless ranks on every GPU, and at least two, can run a kernel and an all-reduce.

    It also tells the launcher how many small ranks its GPUs have room for.
    """
    gpus = launcher.gpu_count
    launch = _try(launcher, max(2, gpus, launcher.nodes))
    if launch.failures:
        raise BackendBroken(_account(launcher, launch))
    if not gpus:
        return
    if max(gpus + 1, largest_world) > len(launch.reports):
        # NVIDIA does not support ranks that share a GPU, and an administrator can forbid it.
        # The largest job may also need more shared memory than there is.
        sharing = _try(launcher, max(gpus + 1, largest_world))
        if sharing.failures and largest_world > gpus:
            raise BackendBroken(_account(launcher, sharing))
        if sharing.failures:
            return
    least_free = min(launch.values())
    launcher.room_for_small_ranks = gpus * (least_free // devices.BYTES_A_RANK)


def _try(launcher: Launcher, ranks: int) -> Launch:
    exercise = Named(".launch.inside.machine:exercise")
    return launcher.run(exercise, world_size=ranks, timeout=preflight_seconds(), defaults={"NCCL_DEBUG": "WARN"})


def _account(launcher: Launcher, launch: Launch) -> str:
    environment, first = launcher.environment, launch.failures[0]
    hung = first.ending is Ending.STUCK
    reason = first.message if hung else f"rank {first.rank}: {first.text}"
    lines = [
        f"{environment.backend} does not work on {environment.device}, so nothing was run: "
        f"a first kernel and all-reduce on {len(launch.reports)} ranks {'hung' if hung else 'failed'}.",
        shortened(reason.strip(), _LONGEST_REASON),
        *_last_words(launch),
    ]
    if environment.backend == "gloo":
        return "\n".join([*lines, "Check that the ranks can reach each other; GLOO_SOCKET_IFNAME names the interface."])
    said = "\n".join(lines)
    known = next((step for pattern, step in _NEXT_STEPS if re.search(pattern, said)), None)
    # A rank that touches memory which /dev/shm cannot give dies of SIGBUS, without a word of why.
    if known in (None, _MORE_SHARED_MEMORY) and launcher.room_in_shared_memory < len(launch.reports) / launcher.nodes:
        share = devices.SHARED_BYTES_A_RANK // 2**20
        known = f"Each rank needs {share} MiB of /dev/shm, which has room for {launcher.room_in_shared_memory}. "
        known += _MORE_SHARED_MEMORY
    return f"{said}\n{known or (_AFTER_A_HANG if hung else _OTHERWISE)} To run on CPU, use --backend gloo."


def _last_words(launch: Launch) -> list[str]:
    """NCCL's exception is generic. Its reason is in the warnings that it prints, or else in its last lines."""
    lines = launch.log.splitlines()
    warnings = [line for line in lines if "NCCL WARN" in line]
    return warnings[:_MOST_WARNINGS] or lines[-_MOST_WARNINGS:]
