"""Tells a job that hangs from one that is slow."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ..core.events.process import Pulse

# Longer than a loaded machine leaves a ready process without the processor.
_DEADLOCK_SECONDS = 8.0
_IDLE_SHARE = 0.06  # of one core; a waiting gloo rank and its pulse use about a third of that
_IDLE_WINDOW_SECONDS = 3.0  # processor time is counted in ticks of 10 ms, too coarse for a shorter one
# Shares of the timeout. A rank may wait for one that sleeps or downloads, so that takes longer to count as a hang.
_WAIT_FOR_AN_IDLE_RANK = 1 / 10
# NCCL waits by spinning, at whichever line next needs the GPU, so there only a frozen stack shows a hang.
_FROZEN_ON_A_GPU = 1 / 5
# For ranks that are not under check yet, or for a server that the sandbox refuses. A sound job may be busy on another
# node meanwhile, or reading from a slow disk.
_WAIT_AT_THE_SANDBOX = 1 / 5


class _Stopwatch:
    def __init__(self) -> None:
        self._value: object = object()
        self._since = 0.0

    def lasted(self, value: object) -> float:
        """For how many seconds it has been given this value."""
        if value != self._value:
            self._value, self._since = value, time.monotonic()
        return time.monotonic() - self._since


class StallDetector:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._counts, self._waits, self._stacks, self._idle = _Stopwatch(), _Stopwatch(), _Stopwatch(), _Stopwatch()
        self._held = _Stopwatch()
        self._samples: list[tuple[float, float]] = []  # a time, and the processor seconds used by then

    def stalled(self, running: Sequence[Pulse], processor_seconds: float, processes: int, held: bool = False) -> bool:
        """Call it at every look at the job, with the latest pulse of each rank that has not ended.

        ``held`` says that the job may be waiting for something that the sandbox keeps from it.
        """
        counts, waits, stacks, on_gpus = [], [], [], True
        for pulse in running:
            status = pulse.status
            counts.append(status.progress)
            if not status.parked:
                stacks.append((status.progress, pulse.place.frames))
                on_gpus = on_gpus and status.device == "cuda" and status.backwards > 0
                if pulse.place.collective:
                    waits.append((status.progress, pulse.place.frames[-1]))
        idle = min(self._counts.lasted(counts), self._waits.lasted(waits), self._idle_for(processor_seconds, processes))
        if min(idle, self._held.lasted(held)) > _WAIT_AT_THE_SANDBOX * self._timeout and held:
            return True
        frozen = self._stacks.lasted(stacks)
        if waits and len(waits) == len(stacks) and idle > _DEADLOCK_SECONDS:
            return True
        if waits and idle > _WAIT_FOR_AN_IDLE_RANK * self._timeout:
            return True
        return bool(stacks) and on_gpus and frozen > _FROZEN_ON_A_GPU * self._timeout

    def _idle_for(self, used: float, processes: int) -> float:
        """How long the whole job has used next to no processor time."""
        now = time.monotonic()
        self._samples.append((now, used))
        while now - self._samples[0][0] >= _IDLE_WINDOW_SECONDS:
            del self._samples[0]
        busy = used - self._samples[0][1] > _IDLE_SHARE * _IDLE_WINDOW_SECONDS * max(processes, 1)
        return self._idle.lasted(now if busy else None)
