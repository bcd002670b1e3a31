"""Tells the user's own lines from those of Python, the frameworks and this package."""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType
from typing import Any, Iterable, Iterator

from ...core.frames import is_installed

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "transformers")


def ours(file: str) -> bool:
    return file.startswith(_OURS)


@functools.lru_cache(maxsize=None)
def _distance(file: str) -> int:
    """0 for the user's file, 1 for an installed package that may be theirs, 2 for what cannot be."""
    if ours(file) or file.startswith("<") or "torchinductor_" in file:  # the last is generated code
        return 2
    for name in _FRAMEWORKS:
        if any(file.startswith(path + os.sep) for path in getattr(sys.modules.get(name), "__path__", ())):
            return 2
    if is_installed(file):
        return 1
    launcher = os.path.dirname(file) == os.path.dirname(sys.executable)
    return 2 if launcher or file.startswith(_STANDARD) else 0


def choose(places: Iterable[tuple[str, int]]) -> str | None:
    """The first of these files and lines that is the user's, as ``file:line``."""
    installed = None
    for file, line in places:
        if _distance(file) == 0:
            return f"{os.path.abspath(file)}:{line}"
        if _distance(file) == 1 and not installed:
            installed = f"{file}:{line}"
    return installed


def choose_among(stack: Iterable[FrameType]) -> str | None:
    return choose((frame.f_code.co_filename, frame.f_lineno) for frame in stack)


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def here() -> str | None:
    """The user's line that is running."""
    return choose_among(frames())


def caller() -> FrameType:
    """The innermost frame that is not this package's."""
    return next(frame for frame in frames() if not ours(frame.f_code.co_filename))


def is_users_file(file: str) -> bool:
    return _distance(file) == 0


def is_users(frame: FrameType) -> bool:
    return is_users_file(frame.f_code.co_filename)


def called_by_user(depth: int) -> bool:
    return _distance(sys._getframe(depth + 1).f_code.co_filename) == 0
