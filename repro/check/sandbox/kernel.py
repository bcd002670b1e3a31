"""The calls to Linux that Python's ``os`` lacks."""

from __future__ import annotations

import ctypes
import errno
import os
import signal
from collections.abc import Callable
from typing import Any

libc = ctypes.CDLL(None, use_errno=True)
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVILEGES = 1, 36, 38


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _words(arguments: tuple[Any, ...]) -> list[Any]:
    return [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]


def syscall(*arguments: Any) -> int:
    return checked(libc.syscall(*_words(arguments)))


def _prctl(option: int, value: int) -> None:
    checked(libc.prctl(*_words((option, value, 0, 0, 0))))


def forbid_new_privileges() -> None:
    _prctl(_SET_NO_NEW_PRIVILEGES, 1)


def adopt_orphans() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def forbids_writing(path: str) -> bool:
    """By the file's permissions. ``os.access`` does not tell those from a read-only mount."""
    return libc.access(os.fsencode(path), os.W_OK) < 0 and ctypes.get_errno() == errno.EACCES


def holds_in_a_child(trial: Callable[[], object]) -> bool:
    """For what cannot be undone, even when it fails half way."""
    child = os.fork()
    if not child:
        try:
            os._exit(0 if trial() else 1)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0
