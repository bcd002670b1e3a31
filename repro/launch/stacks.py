"""Reads a rank's stack: where it is, and what it waits in."""

from __future__ import annotations

import os
import re
import traceback
from dataclasses import dataclass

from ..core.frames import is_library, waits_in

_FRAME = re.compile(r'File "(.*)", line (\d+) in (\S+)')
_LAUNCHER = os.path.join("launch", "inside", "")


@dataclass(frozen=True)
class RankStack:
    """The main thread's frames, outermost first, without the launcher's own."""

    frames: tuple[traceback.FrameSummary, ...]

    @classmethod
    def parse(cls, dump: str) -> RankStack:
        main_thread = dump.rsplit("(most recent call first)", 1)[-1]  # the oldest thread is printed last
        frames = [traceback.FrameSummary(file, int(line), name) for file, line, name in _FRAME.findall(main_thread)]
        return cls(tuple(frame for frame in reversed(frames) if _LAUNCHER not in frame.filename))

    @property
    def collective(self) -> str:
        """What the rank waits in, or the empty string if it is not communicating."""
        return waits_in([(frame.filename, frame.name) for frame in self.frames])

    @property
    def place(self) -> str:
        """`` at FILE:LINE``, for the innermost line that is not a library's."""
        own = [frame for frame in self.frames if not is_library(frame.filename)]
        return f" at {os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""

    def __str__(self) -> str:
        lines = traceback.StackSummary.from_list(self.frames).format()
        return "".join(["Stack (most recent call last):\n", *lines]) if lines else ""
