"""What the frames of a stack say: whose code it is, and what it waits in."""

from __future__ import annotations

import itertools
import re
from typing import Sequence

_INSTALLED = re.compile(r"(site|dist)-packages")
# The standard library, code without a file, and a launcher such as bin/torchrun.
_PYTHONS_OWN = re.compile(r"[/\\]lib[/\\]python\d|^<|/bin/[\w-]+$")
_COMMUNICATING = re.compile(r"/torch/(distributed/|nn/parallel/|autograd/)")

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
    if any("/fsdp/" in file for file, _ in inner):
        reducing = any(re.search(r"backward|reduce", function) for _, function in inner)
        return "backward (FSDP's collectives)" if reducing else "FSDP's gathering of weights"
    for pattern, name in _WAITS:
        if any(re.fullmatch(pattern, function) for _, function in inner):
            return name
    calls = [function for file, function in inner if "/distributed/" in file and function != "wrapper"]
    return calls[-1] if calls else "DDP's forward" if inner and "/parallel/" in inner[0][0] else ""


def is_installed(file: str) -> bool:
    return bool(_INSTALLED.search(file))


def is_library(file: str) -> bool:
    """By the path alone, which may come from another machine's log."""
    return is_installed(file) or bool(_PYTHONS_OWN.search(file))
