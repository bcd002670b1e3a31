"""Chooses the backend, and places ranks on GPUs so that parallel jobs do not collide."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import BadInput, CannotRun, unknown

BACKENDS = ("auto", "gloo", "nccl")


@dataclass(frozen=True)
class Gpu:
    """``selector`` is its entry in ``CUDA_VISIBLE_DEVICES``; ``key`` names it the same in every process."""

    name: str
    selector: str
    key: str


def visible_gpus(found: Sequence[tuple[str, str]], environ: Mapping[str, str]) -> tuple[Gpu, ...]:
    """``found`` is the name and UUID of each device, in the order of ``CUDA_VISIBLE_DEVICES``."""
    listed = environ.get("CUDA_VISIBLE_DEVICES")
    selectors = [entry.strip() for entry in listed.split(",")] if listed else map(str, range(len(found)))
    return tuple(Gpu(name, selector, uuid or selector) for (name, uuid), selector in zip(found, selectors))


def choose_backend(wanted: str, gpus: Sequence[Gpu]) -> str:
    if wanted not in BACKENDS:
        raise BadInput(unknown("backend", wanted, BACKENDS))
    if wanted == "nccl" and not gpus:
        raise CannotRun(
            "the nccl backend needs a GPU, and this torch sees none. Check CUDA_VISIBLE_DEVICES and that torch is a "
            "CUDA build, or run on CPU with --backend gloo (in a checkout: nox -s cpu_matrix)."
        )
    return "nccl" if gpus and wanted != "gloo" else "gloo"


@contextlib.contextmanager
def lease(
    gpus: Sequence[Gpu], ranks: int, check: Callable[[], None], folder: Path | None = None
) -> Iterator[list[Gpu]]:
    """Hold one GPU a rank, or all of them if they are too few. ``check`` may raise to give up waiting.

    The locks are files, so they also hold between xdist workers and separate commands, and a killed
    holder frees them.
    """
    import filelock
    import platformdirs

    folder = folder or platformdirs.user_cache_path("ddp-repro") / "gpus" / socket.gethostname()
    folder.mkdir(parents=True, exist_ok=True)

    def take(name: str, locks: contextlib.ExitStack) -> bool:
        with contextlib.suppress(filelock.Timeout):
            locks.enter_context(filelock.FileLock(folder / f"{name.replace('/', '-')}.lock", timeout=0))
            return True
        return False

    def pause() -> None:
        check()
        time.sleep(0.02)

    held: list[Gpu] = []
    with contextlib.ExitStack() as locks:
        # One job gathers at a time, or two could each hold half of what the other needs.
        with contextlib.ExitStack() as turn:
            while not take("turn", turn):
                pause()
            while len(held) < min(ranks, len(gpus)):
                free = next((gpu for gpu in gpus if gpu not in held and take(gpu.key, locks)), None)
                if free:
                    held.append(free)
                else:
                    pause()
        yield held


def place(local_rank: int, local_ranks: int, gpus: Sequence[Gpu]) -> tuple[str, dict[str, str]]:
    """A rank's device, and the environment variables that go with it."""
    if not gpus:
        return "cpu", {}
    environ = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.selector for gpu in gpus)}
    if local_ranks > len(gpus):
        # NCCL refuses two ranks with one host and one GPU. As separate hosts, they talk through sockets.
        environ |= {"NCCL_HOSTID": f"{socket.gethostname()}-{local_rank}", "NCCL_IB_DISABLE": "1"}
    return f"cuda:{local_rank % len(gpus)}", environ


def cores() -> int:
    """The cores that this process may use, which in a container can be far fewer than the machine's."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count
