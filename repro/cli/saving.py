"""Saves a long run as it goes, because a scheduler ends a job with SIGKILL."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from .files import CannotWrite
from .streams import announce

# A save writes the whole file. Resting this many times as long keeps that to a twentieth of one core.
_REST = 19


@contextlib.contextmanager
def saved_as_it_goes(save: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Calls ``save`` now, and soon after each call of the function that it yields. No save outlasts the block."""
    changed, finished = threading.Event(), threading.Event()

    last_problem = ""

    def try_to_save() -> None:
        nonlocal last_problem
        try:
            save()
            last_problem = ""
        except (CannotWrite, OSError) as error:  # say it now: the run may be killed before its last save
            if str(error) != last_problem:
                announce(f"the run goes on, but {error}")
            last_problem = str(error)

    def keep_saving() -> None:
        while changed.wait() and not finished.is_set():
            changed.clear()
            started = time.monotonic()
            try_to_save()
            if finished.wait(_REST * (time.monotonic() - started)):
                return

    try_to_save()
    saver = threading.Thread(target=keep_saving)
    saver.start()
    try:
        yield changed.set
    finally:
        finished.set()
        changed.set()
        saver.join()
