"""Tells a job that hangs from one that is slow, so that a hang need not cost the whole timeout.

A job hangs only if nothing can end its wait: every rank that has not left is in a collective, and stays there. A rank
that is anywhere else may be uploading, sleeping or compiling, and gets all the time that ``--timeout`` gives it.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from ..core.events.process import Heartbeat

# Longer than a loaded machine leaves a ready process without the processor.
_DEADLOCK_SECONDS = 8.0
_IDLE_SHARE = 0.06  # of one core; a waiting gloo rank and its heartbeat use about a third of that
_IDLE_WINDOW_SECONDS = 3.0  # processor time is counted in ticks of 10 ms, too coarse for a shorter one
# Of the timeout, where the work that a job waits for would not show as processor time: it is on a GPU, or on a node
# that is not under check yet.
_SHARE_FOR_UNSEEN_WORK = 1 / 5


def spins(heartbeat: Heartbeat) -> bool:
    """NCCL waits by spinning, so the processor time of a rank on a GPU says nothing. That of its children does."""
    return heartbeat.status.device == "cuda"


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
    """``stuck`` is the weaker test for when the timeout has run out: it holds although some other process is busy."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._progress, self._stacks, self._idle = _Stopwatch(), _Stopwatch(), _Stopwatch()
        self._samples: list[tuple[float, float]] = []  # a time, and the processor seconds used by then
        self.stuck = False

    def stalled(self, running: Sequence[Heartbeat], used: float, processes: int, missing: bool, cut_off: bool) -> bool:
        """Call it at every look at the job, with the latest heartbeat of each rank that has not ended.

        ``used`` is the processor time of all processes that do not spin. Ranks are ``missing`` until all have joined.
        The job is ``cut_off`` if it may be waiting for a server that the sandbox refuses.
        """
        held = cut_off or (missing and not running)
        progress = self._progress.lasted((held, [heartbeat.status.progress for heartbeat in running]))
        idle = min(progress, self._idle_for(used, processes))
        if held and idle > _SHARE_FOR_UNSEEN_WORK * self._timeout:
            return True
        places = [heartbeat.place for heartbeat in running if not heartbeat.status.parked]
        still = min(progress, self._stacks.lasted(places))
        all_wait = bool(places) and not missing and all(place.collective for place in places)
        computing = any("backward" in place.collective for place in places)  # a slow one looks like one that waits
        self.stuck = all_wait and not computing and still > min(_DEADLOCK_SECONDS, self._timeout / 2)
        unseen = _SHARE_FOR_UNSEEN_WORK * self._timeout if any(map(spins, running)) else 0.0
        return all_wait and min(still, idle) > max(_DEADLOCK_SECONDS, unseen)

    def _idle_for(self, used: float, processes: int) -> float:
        """How long the job has used next to no processor time. The sum falls when a child ends, which is work too."""
        now = time.monotonic()
        self._samples.append((now, used))
        while now - self._samples[0][0] >= _IDLE_WINDOW_SECONDS:
            del self._samples[0]
        busy = abs(used - self._samples[0][1]) > _IDLE_SHARE * _IDLE_WINDOW_SECONDS * max(processes, 1)
        return self._idle.lasted(now if busy else None)
