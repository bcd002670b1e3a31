"""Sees that the ranks of a tiny model wait for each other, long before the job's timeout would."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import psutil

from .inside.job import RankFiles


class DeadlockDetector(Protocol):
    """It is a deadlock once ``nothing_moved`` has held at every look for ``seconds``."""

    seconds: float

    def nothing_moved(self, ranks: Mapping[int, RankFiles]) -> bool:
        """Since the last look. ``ranks`` are all of the job's, by process id."""


def _asleep(process: psutil.Process) -> bool:
    return process.status() in (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE)


class AllAsleep:
    """gloo waits by sleeping. Ranks that have returned sleep for good."""

    seconds = 1.0  # a thousand times an all-reduce of a tiny model, so a busy machine does not look like a deadlock

    def __init__(self) -> None:
        self._switches: list[object] = []

    def nothing_moved(self, ranks: Mapping[int, RankFiles]) -> bool:
        try:
            processes = list(map(psutil.Process, ranks))
            before, self._switches = self._switches, [process.num_ctx_switches() for process in processes]
            if before != self._switches or not all(map(_asleep, processes)):
                return False
            # A rank also sleeps while its loader's workers start.
            return all(all(map(_asleep, process.children())) for process in processes)
        except psutil.Error:  # one has just ended
            return False


class AllStandingStill:
    """NCCL waits by spinning, so each rank writes a line whenever one of its threads has moved.

    A rank also stands still while CUDA or NCCL starts, so ``seconds`` must be as long as that may take.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._sizes: list[int] = []

    def nothing_moved(self, ranks: Mapping[int, RankFiles]) -> bool:
        try:
            before, self._sizes = self._sizes, [files.collectives.stat().st_size for files in ranks.values()]
        except FileNotFoundError:  # one has not joined the group yet
            return False
        return before == self._sizes
