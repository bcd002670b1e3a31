"""The one loop that watches processes until it is time to end them, and the tree of a command's processes.

The ranks of a fork server, the job under ``check`` and the command of a bisection all run under ``supervise``.
"""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import psutil

# After SIGKILL a process is gone at once, unless it is in the kernel: freeing a GPU, or waiting for a disk.
_DYING_SECONDS = 5.0
_DYING_POLL_SECONDS = 0.01


class Stop(Enum):
    """Why the watching ended."""

    EXITED = auto()
    ENOUGH = auto()
    FAILED = auto()
    STALLED = auto()
    TIMED_OUT = auto()
    INTERRUPTED = auto()
    REFUSED = auto()  # a write could not be kept from the user's files


@dataclass(frozen=True)
class JobStatus:
    """``stop`` takes effect once it has stood for ``grace`` seconds, in which peers can show what became of them.

    The timeout starts again whenever ``progress`` changes.
    """

    stop: Stop | None = None
    grace: float = 0.0
    progress: object = None


class Supervised(Protocol):
    def listen(self, seconds: float) -> JobStatus:
        """Wait at most this long for something to happen."""


def supervise(processes: Supervised, timeout: float) -> Stop:
    """It ends nothing: the caller may first want the stacks of those that still run."""
    status = processes.listen(0)
    progress, timed_out, due = status.progress, time.monotonic() + timeout, math.inf
    while True:
        now = time.monotonic()
        if status.progress != progress:
            progress, timed_out = status.progress, now + timeout
        due = min(due, now + status.grace) if status.stop else math.inf
        if status.stop and now >= due:
            return status.stop
        if not status.stop and now >= timed_out:
            return Stop.TIMED_OUT
        status = processes.listen((due if status.stop else timed_out) - now)


def alive(process: psutil.Process) -> bool:
    """A zombie has ended, although in a container no init may ever reap it."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class ProcessTree:
    """All that a command has started. torchrun gives each rank a session of its own, so no one signal reaches them."""

    def __init__(self, root: int) -> None:
        self._processes = {root: psutil.Process(root)}

    def __contains__(self, pid: int) -> bool:
        return pid in self._processes

    def add(self, process: psutil.Process) -> None:
        """One that belongs to the command, but was orphaned before it was seen."""
        self._processes.setdefault(process.pid, process)

    def refresh(self) -> None:
        for process in list(filter(alive, self._processes.values())):
            with contextlib.suppress(psutil.Error):
                if process.ppid() not in self._processes:  # the others are found below it
                    for child in process.children(recursive=True):
                        self.add(child)

    def runs(self, pid: int) -> bool:
        return pid in self._processes and alive(self._processes[pid])

    def processor_seconds(self) -> float:
        used = 0.0
        for process in self._processes.values():
            with contextlib.suppress(psutil.Error):
                used += sum(process.cpu_times()[:2])
        return used

    def kill(self) -> None:
        """With SIGKILL, so that no handler saves a checkpoint. It waits, because the next run may need their port."""
        self.refresh()
        for process in self._processes.values():
            with contextlib.suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + _DYING_SECONDS
        while any(map(alive, self._processes.values())) and time.monotonic() < deadline:
            time.sleep(_DYING_POLL_SECONDS)
