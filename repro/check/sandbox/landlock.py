"""Has the kernel refuse every write outside some folders, for this process and all that it starts.

Landlock does not cover a file's mode, owner, times or extended attributes. Before its version 3 it does not cover
truncation, and version 1 refuses every rename and link across folders, with EXDEV. ``files.py`` makes up for the
first two, and ``copy_on_write.py`` copies where it cannot rename.
"""

from __future__ import annotations

import contextlib
import os
import struct
import sys
from collections.abc import Iterable

from .kernel import forbid_new_privileges, syscall

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_MOVE_ACROSS_FOLDERS, _TRUNCATE = 1 << 13, 1 << 14
ALLOWS_MOVES, STOPS_TRUNCATION = 2, 3


def version() -> int:
    """0 where there is no Landlock."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)
    return 0


def restrict(writable: Iterable[str], abi: int) -> None:
    rights = _WRITE_FILE | _REMOVE_AND_MAKE
    if abi >= ALLOWS_MOVES:
        rights |= _MOVE_ACROSS_FOLDERS
    if abi >= STOPS_TRUNCATION:
        rights |= _TRUNCATE
    ruleset = syscall(_CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    for folder in filter(os.path.isdir, writable):
        handle = os.open(folder, os.O_PATH)
        syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, handle), 0)
        os.close(handle)
    forbid_new_privileges()
    syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
