"""Bytecode for a new environment. Compiling torch takes longer than installing it, so it is seldom done.

uv's ``--compile-bytecode`` would compile the same torch at each step of a search, while the whole cache is locked.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence

from .cache import Stack


def prepare(stack: Stack, others: Sequence[Stack]) -> None:
    """A failure here costs only time, so none is raised."""
    kin = [other for other in others if other.python == stack.python and other.folder != stack.folder]
    if kin:
        _borrow(stack, max(reversed(kin), key=lambda other: len(other.packages.items() & stack.packages.items())))
    # Python keeps what it imports, which is far less than everything, unless it has been told not to.
    if sys.dont_write_bytecode:
        command = [str(stack.interpreter), "-I", "-m", "compileall", "-qq", str(stack.folder / "lib")]
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _borrow(stack: Stack, donor: Stack) -> None:
    """Link the donor's bytecode of each source that is the very same file in both."""
    for folder, _, files in os.walk(donor.folder / "lib"):
        if os.path.basename(folder) != "__pycache__":
            continue
        ours = stack.folder / os.path.relpath(folder, donor.folder)
        for name in files:
            source = f"{name.partition('.')[0]}.py"
            with contextlib.suppress(OSError):
                if os.path.samefile(os.path.join(os.path.dirname(folder), source), ours.with_name(source)):
                    ours.mkdir(exist_ok=True)
                    os.link(os.path.join(folder, name), ours / name)
