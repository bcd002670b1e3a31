"""Waits for the threads that write a checkpoint while training goes on, so that none is taken half written.

A thread that is handed a state dict may sleep before it saves, and rename the file afterwards. So it counts from the
moment that it is busy until it has ended, or waits for more work.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Any

from .. import places

_WAITING_ROOMS = tuple(os.path.join(os.path.dirname(os.__file__), name) for name in ("threading.py", "queue.py"))
_POOL = os.path.join("concurrent", "futures", "thread.py")
_POLL_SECONDS = 0.01  # also lets a thread that has just been given work wake up


def _is_busy(thread: int, saves: bool) -> bool:
    """Of the threads that have not saved, only the script's own and a pool's count. A library's may never rest."""
    frame = sys._current_frames().get(thread)
    stack = [each.f_code for each in places.frames(frame)] if frame else []
    if not frame or stack[0].co_filename in _WAITING_ROOMS or stack[0].co_filename.endswith(_POOL):
        return False
    return saves or any(code.co_filename.endswith(_POOL) or places.is_users_file(code.co_filename) for code in stack)


class Writers:
    """``script`` is the thread that trains."""

    def __init__(self) -> None:
        self.script = threading.get_ident()
        self._busy_before: set[int] | None = None
        self._saving: set[int] = set()
        self._futures: list[Any] = []

    def _others(self) -> set[int]:
        return {thread.ident for thread in threading.enumerate() if thread.ident} - {self.script}

    def expect(self) -> None:
        """The script takes a state dict. A thread that is busy already has other work."""
        self._busy_before = {thread for thread in self._others() if _is_busy(thread, saves=False)}

    def enlist(self) -> bool:
        """The calling thread saves. Returns whether it is another than the script's."""
        if threading.get_ident() == self.script:
            return False
        self._saving.add(threading.get_ident())
        return True

    def add(self, future: Any) -> None:
        self._futures.append(future)

    def is_awaited(self) -> bool:
        """Whether the script itself waits for a thread, in ``join`` or ``result``."""
        time.sleep(_POLL_SECONDS)  # it may still be in the thread's start
        files = [frame.f_code.co_filename for frame in places.frames(sys._current_frames().get(self.script))]
        return files[0] in _WAITING_ROOMS

    def _working(self) -> bool:
        suspects = self._others() - self._busy_before if self._busy_before is not None else set()
        if any(_is_busy(thread, thread in self._saving) for thread in suspects | self._saving):
            return True
        return not all(future.done() for future in self._futures)

    def wait(self) -> None:
        if self._busy_before is not None or self._saving or self._futures:
            time.sleep(_POLL_SECONDS)
            while self._working():
                time.sleep(_POLL_SECONDS)
        self._busy_before, self._saving, self._futures = None, set(), []
