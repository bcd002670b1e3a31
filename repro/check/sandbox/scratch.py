"""The folder that takes a job's records and writes. One that a killed ``check`` left is removed by the next."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..probes.journal import LOCK
from ..probes.sandbox_hooks import COPIES
from . import shared_memory
from .shared_memory import SharedMemory

_PREFIX = "ddp-"  # short, because sockets are made in it
TEMPORARY = "tmp"  # in it: the job's temporary folder, where no overlay covers the usual one
_LONGEST_TMPDIR = 60  # a socket's path has 107 bytes, and programs such as a DataLoader add up to 40 of their own
# Compilers and drivers fill these, and run or load what they wrote.
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")


@dataclass(frozen=True)
class Scratch:
    """The folder is in use for as long as any process has the descriptor ``lock`` open."""

    folder: Path
    lock: int


def _signature(folder: Path) -> bytes:
    """Tells our folder from one that only looks like it, from a copy, and from another machine's on a shared disk."""
    return os.fsencode(f"ddp-repro check on {os.uname().nodename} in {folder}\n")


def _remove(folder: Path) -> None:
    for parent, folders, _ in os.walk(folder):
        for name in folders:  # an overlay leaves some without any permission, and so may the job
            with contextlib.suppress(OSError):
                if not os.path.islink(os.path.join(parent, name)):
                    os.chmod(os.path.join(parent, name), stat.S_IRWXU)
    with contextlib.suppress(OSError):
        for entry in folder.iterdir():  # the lock goes last, so that a removal which is cut short is taken up again
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(home: Path) -> None:
    for folder in home.glob(_PREFIX + "*"):
        with contextlib.suppress(OSError):
            if folder.is_symlink() or folder.stat().st_uid != os.getuid():
                continue
            with open(folder / LOCK, "rb+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if lock.read() == _signature(folder):
                    _remove(folder)


@contextlib.contextmanager
def create() -> Iterator[Scratch]:
    home = Path(tempfile.gettempdir()).resolve()
    _remove_abandoned(home)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home))
    with open(folder / LOCK, "wb", buffering=0) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            lock.write(_signature(folder))
            (folder / COPIES).mkdir()
            yield Scratch(folder, lock.fileno())
        finally:
            _remove(folder)


def stand_ins(folder: str, memory: SharedMemory) -> dict[str, str]:
    """Returns the variables that give a job real folders for what needs one, where no overlay takes its writes."""
    temporary, usual = os.path.join(folder, TEMPORARY), os.environ.get("TMPDIR", "")
    os.mkdir(temporary)
    with contextlib.suppress(OSError):
        for name in os.listdir(usual):  # a cluster's job may find its data there
            if not name.startswith(_PREFIX):
                os.symlink(os.path.abspath(os.path.join(usual, name)), os.path.join(temporary, name))
    variables = {"TMPDIR": temporary}
    if len(os.fsencode(temporary)) > _LONGEST_TMPDIR and os.access(shared_memory.FOLDER, os.W_OK):
        variables["TMPDIR"] = f"{shared_memory.FOLDER}/{os.path.basename(folder)}.tmp"
        os.symlink(temporary, variables["TMPDIR"])
        memory.note_new(variables["TMPDIR"])
    for name in _CACHES:
        variables[name] = os.path.join(folder, "caches", name.lower())
        os.makedirs(variables[name])
    return variables
