"""Chooses the backend, and places ranks on GPUs so that parallel jobs do not collide."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import BackendBroken, BadInput, unknown
from .inside.machine import Card, Cards

BACKENDS = ("auto", "gloo", "nccl")
HIDDEN = {"CUDA_VISIBLE_DEVICES": ""}

# For a rank of a tiny model: its CUDA context, cuBLAS's workspace and NCCL's buffers, with room to spare.
BYTES_A_RANK = 2 * 2**30
# NCCL's socket transport takes 34 MB of /dev/shm for each rank (its ncclProxyOpsPool), whatever NCCL_SHM_DISABLE says.
# The rest is for its small segments. Docker gives a container 64 MiB.
SHARED_BYTES_A_RANK = 36 * 2**20
SHARED_MEMORY = "/dev/shm"
# A GPU gives its time to one process after another, so more jobs than this would only wait on it.
_MOST_SLOTS = 16
_POLL_SECONDS = 0.02

# NCCL refuses two ranks with one host and one GPU. As separate hosts, they talk through sockets.
# NCCL 2.30 also wants the last variable.
_AS_SEPARATE_HOSTS = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_MULTI_RANK_GPU_ENABLE": "1"}


@dataclass(frozen=True)
class Gpu:
    """``selector`` is its entry in ``CUDA_VISIBLE_DEVICES``; ``key`` names it the same in every process.

    ``slots`` is how many small jobs it holds at once.
    """

    name: str
    selector: str
    key: str
    slots: int


def visible_gpus(cards: Sequence[Card], environ: Mapping[str, str]) -> tuple[Gpu, ...]:
    """``cards`` are in the order of ``CUDA_VISIBLE_DEVICES``."""
    listed = environ.get("CUDA_VISIBLE_DEVICES")
    selectors = listed.replace(" ", "").split(",") if listed else map(str, range(len(cards)))
    gpus = []
    for card, selector in zip(cards, selectors):
        pairs_of_ranks = card.memory // (2 * BYTES_A_RANK)
        key = card.uuid or f"{socket.gethostname()}-{selector}"
        gpus.append(Gpu(card.name, selector, key, slots=max(1, min(pairs_of_ranks, _MOST_SLOTS))))
    return tuple(gpus)


def ranks_in_shared_memory() -> int:
    """How many more ranks of NCCL this machine's shared memory has room for."""
    try:
        return shutil.disk_usage(SHARED_MEMORY).free // SHARED_BYTES_A_RANK
    except FileNotFoundError:  # there is nothing to share out, and the preflight tells whether NCCL minds
        return sys.maxsize


def choose_backend(wanted: str, find_cards: Callable[[], Cards]) -> str:
    """``find_cards`` starts CUDA, so gloo never calls it."""
    if wanted not in BACKENDS:
        raise BadInput(unknown("backend", wanted, BACKENDS))
    if wanted == "gloo":
        return "gloo"
    cards = find_cards()
    if wanted == "nccl" and not cards.usable:
        raise BackendBroken(
            f"the nccl backend needs a GPU, and torch can use none: {cards.why_none}\n"
            "To run on CPU, use --backend gloo (in a checkout: nox -s cpu_matrix)."
        )
    return "nccl" if cards.usable else "gloo"


class _Locks:
    """Files, so they also hold between xdist workers and separate commands, and a killed holder frees them."""

    def __init__(self, folder: Path | None) -> None:
        # Not the home folder, which other nodes share, and where locks may not work.
        self._folder = folder or Path(tempfile.gettempdir(), f"ddp-repro-gpus-{os.getuid()}")
        self._folder.mkdir(mode=0o700, exist_ok=True)

    def take(self, names: Sequence[str], held: contextlib.ExitStack) -> bool:
        """All of them, or none."""
        import filelock

        with contextlib.suppress(filelock.Timeout), contextlib.ExitStack() as taken:
            for name in names:
                taken.enter_context(filelock.FileLock(self._folder / f"{name.replace('/', '-')}.lock", timeout=0))
            held.push(taken.pop_all())
            return True
        return False


def _offers(gpus: Sequence[Gpu], small: bool) -> Iterator[tuple[Gpu, list[str]]]:
    """Each GPU with the locks that would hold it. The lowest slots come first, which spreads jobs over the GPUs."""
    if not small:
        for gpu in gpus:
            yield gpu, [f"{gpu.key}.{slot}" for slot in range(gpu.slots)]
        return
    for slot in range(_MOST_SLOTS):
        for gpu in gpus:
            if slot < gpu.slots:
                yield gpu, [f"{gpu.key}.{slot}"]


def _wait_until(done: Callable[[], bool], check: Callable[[], None]) -> None:
    while not done():
        check()
        time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def lease(
    gpus: Sequence[Gpu], ranks: int, check: Callable[[], None], small: bool = False, folder: Path | None = None
) -> Iterator[list[Gpu]]:
    """Hold one GPU a rank, or all of them if they are too few. ``check`` may raise to give up waiting.

    A ``small`` job takes one slot of each. Any other has them to itself, as nothing is known of the memory it needs.
    """
    locks = _Locks(folder)
    leased: list[Gpu] = []

    def gather() -> bool:
        for gpu, names in _offers(gpus, small):
            if gpu not in leased and locks.take(names, held):
                leased.append(gpu)
            if len(leased) == min(ranks, len(gpus)):
                return True
        return False

    with contextlib.ExitStack() as held:
        # One job gathers at a time, or two could each hold half of what the other needs.
        with contextlib.ExitStack() as turn:
            _wait_until(lambda: locks.take(["turn"], turn), check)
            _wait_until(gather, check)
        yield leased


@contextlib.contextmanager
def lease_shared_memory(ranks: int, room: int, check: Callable[[], None], folder: Path | None = None) -> Iterator[None]:
    """Hold a share for each rank, of the ``room`` that there is. A job that needs more takes all, and so runs alone."""
    locks, room = _Locks(folder), max(room, 1)
    wanted = min(ranks, room)

    def gather() -> bool:
        for first in range(room - wanted + 1):
            if locks.take([f"shared-memory.{share}" for share in range(first, first + wanted)], held):
                return True
        return False

    with contextlib.ExitStack() as held:
        _wait_until(gather, check)
        yield


def place(ranks: Sequence[int], gpus: Sequence[Gpu], crowded: bool = False) -> list[tuple[str, dict[str, str]]]:
    """The device of each of this machine's ranks, and the environment variables that go with it.

    ``crowded`` says that ranks which another torchrun agent places use these GPUs too.
    """
    places = []
    for local_rank, rank in enumerate(ranks):
        environ = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.selector for gpu in gpus)}
        if crowded or len(ranks) > len(gpus):
            environ |= {**_AS_SEPARATE_HOSTS, "NCCL_HOSTID": f"{socket.gethostname()}-{rank}"}
        places.append((f"cuda:{local_rank % len(gpus)}", environ))
    return places


def cores() -> int:
    """The cores that this process may use, which in a container can be far fewer than the machine's."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count
