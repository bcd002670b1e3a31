"""Reads a rank's stack: where it is, and what it waits in."""

from __future__ import annotations

import itertools
import os
import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

_FRAME = re.compile(r'File "(.*)", line (\d+) in (\S+)')
_LAUNCHER = os.path.join("launch", "inside", "")
_COMMUNICATING = re.compile(r"/torch/(distributed/|nn/parallel/|autograd/)")
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3[^/]*/|^<")

# The innermost frames of a rank that is blocked in communication, and what to call it.
_WAITS = (
    (r"_sync_buffers|_sync_module_buffers", "DDP's broadcast of buffers"),
    (r"_verify_param_shape_across_processes|_sync_module_states", "DDP's constructor"),
    (r"_pre_forward", "DDP's forward"),
    (r"_engine_run_backward|backward", "backward (DDP's gradient all-reduce)"),
)


def waits_in(frames: Sequence[tuple[str, str]]) -> str:
    """What a stack of files and functions, outermost first, waits in. Empty if it is not communicating."""
    inner = list(itertools.takewhile(lambda frame: _COMMUNICATING.search(frame[0]), reversed(frames)))
    for pattern, name in _WAITS:
        if any(re.fullmatch(pattern, function) for _, function in inner):
            return name
    calls = [function for file, function in inner if "/distributed/" in file and function != "wrapper"]
    return calls[-1] if calls else "DDP's forward" if inner and "/parallel/" in inner[0][0] else ""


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
        return waits_in([(frame.filename, frame.name) for frame in self.frames])

    @property
    def place(self) -> str:
        """`` at FILE:LINE``, for the innermost line that is not a library's."""
        own = [frame for frame in self.frames if not _LIBRARY.search(frame.filename)]
        return f" at {os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""

    def __str__(self) -> str:
        lines = traceback.StackSummary.from_list(self.frames).format()
        return "".join(["Stack (most recent call last):\n", *lines]) if lines else ""
