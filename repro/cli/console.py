"""Reports go to standard output, and progress to standard error."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from .streams import say

_SECONDS_BETWEEN_LINES = 10


def show(report: Text) -> None:
    """In colour on a terminal, unless ``NO_COLOR`` is set."""
    console = Console(soft_wrap=True)
    console.print(report.plain if console.no_color else report, markup=False, highlight=False, emoji=False)


def throttled() -> Callable[[str], None]:
    """A ``say`` for frequent progress, which drops what comes too soon after its last line."""
    last_line = -math.inf

    def tell(message: str) -> None:
        nonlocal last_line
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(message)

    return tell


@contextlib.contextmanager
def progress(done: int, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call after each cell, with the number of surprises so far. A pipe gets plain lines."""
    console = Console(stderr=True)
    live = console.is_terminal and not console.no_color and not console.is_dumb_terminal
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=not live) as bar:
        task, tell = bar.add_task("cells", total=total, completed=done), throttled()

        def advance(surprises: int) -> None:
            nonlocal done
            done += 1
            text = f"cells, {surprises} not as predicted" if surprises else "cells"
            bar.update(task, completed=done, description=text)
            if not live:
                (say if done == total else tell)(f"{done}/{total} {text}")

        yield advance
