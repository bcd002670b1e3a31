"""Saves a long run as it goes, because a scheduler ends a job with SIGKILL."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

# A save writes the whole file. Resting this many times as long keeps that to a twentieth of one core.
_REST = 19


@contextlib.contextmanager
def saved_as_it_goes(save: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Calls ``save`` now, and soon after each call of the function that it yields. No save outlasts the block."""
    changed, finished = threading.Event(), threading.Event()

    def keep_saving() -> None:
        while changed.wait() and not finished.is_set():
            changed.clear()
            started = time.monotonic()
            with contextlib.suppress(OSError):  # the last save reports a disk that is still full by then
                save()
            if finished.wait(_REST * (time.monotonic() - started)):
                return

    save()
    saver = threading.Thread(target=keep_saving)
    saver.start()
    try:
        yield changed.set
    finally:
        finished.set()
        changed.set()
        saver.join()
