"""Reads the stacks that ``faulthandler`` dumps."""

from __future__ import annotations

import os
import re
import traceback
from dataclasses import dataclass

_FRAME = re.compile(r'File "(.*)", line (\d+) in (\S+)')
_LAUNCHER = os.path.join("launch", "inside", "")
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3[^/]*/|^<")
_COLLECTIVES = os.path.join("torch", "distributed", "")
# DDP communicates from C++, so the innermost Python frame is all that shows.
_DDP_WAITS = {
    os.path.join("torch", "autograd", ""): "backward",
    os.path.join("torch", "nn", "parallel", ""): "a collective of DDP",
}


@dataclass(frozen=True)
class Stack:
    """The main thread's frames, outermost first, without the launcher's own."""

    frames: tuple[traceback.FrameSummary, ...]

    @classmethod
    def parse(cls, dump: str) -> Stack:
        main_thread = dump.rsplit("(most recent call first)", 1)[-1]  # the oldest thread is printed last
        frames = [traceback.FrameSummary(file, int(line), name) for file, line, name in _FRAME.findall(main_thread)]
        return cls(tuple(frame for frame in reversed(frames) if _LAUNCHER not in frame.filename))

    @property
    def collective(self) -> str:
        """What the rank waits in, or the empty string if it is not communicating."""
        for frame in self.frames:
            if _COLLECTIVES in frame.filename and not frame.name.startswith(("_", "wrapper")):
                return frame.name
        innermost = self.frames[-1].filename if self.frames else ""
        if _COLLECTIVES in innermost:
            return "a collective"
        return next((name for folder, name in _DDP_WAITS.items() if folder in innermost), "")

    @property
    def place(self) -> str:
        """`` at FILE:LINE``, for the innermost line that is not a library's."""
        own = [frame for frame in self.frames if not _LIBRARY.search(frame.filename)]
        return f" at {os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""

    def __str__(self) -> str:
        lines = traceback.StackSummary.from_list(self.frames).format()
        return "".join(["Stack (most recent call last):\n", *lines]) if lines else ""
