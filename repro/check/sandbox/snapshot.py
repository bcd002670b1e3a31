"""Keeps a copy of all that a job has done to the files, and gives it to a later launch in a sandbox of its own.

A snapshot is the same at both levels of the sandbox: a tree of the files that the job has written, and an index of
its folders and of what it has deleted. It is put back through the later sandbox, as if that job had made the
changes itself.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from . import scratch
from .copy_on_write import CopyOnWrite, Spot
from .levels import Sandbox
from .shared_memory import SharedMemory

_SNAPSHOT, _WRITTEN, _INDEX = "snapshot", "written", "index.json"
CLOCK_TICK = 0.02  # the kernel dates a file by a clock that is up to this many seconds behind


def _with_content(path: str) -> Iterator[str]:
    yield path
    for parent, folders, files in os.walk(path):
        yield from (os.path.join(parent, name) for name in (*folders, *files))


def _touched(folder: str, sandbox: Sandbox, memory: SharedMemory) -> list[str]:
    """With each folder before its content."""
    paths = set(sandbox.overlay.touched() if sandbox.overlay else sandbox.layer.touched())
    temporary = os.path.join(folder, scratch.TEMPORARY)
    for unshielded in (temporary, *memory.added):
        paths.update(filter(os.path.lexists, _with_content(unshielded)))
    return sorted(paths - {sandbox.proof, temporary})


def _as_the_job_sees(path: str, layer: CopyOnWrite) -> Spot:
    try:
        return layer.locate(path, follow=False)
    except (FileNotFoundError, NotADirectoryError):
        return Spot(path, path, 0)


def keep(folder: str, sandbox: Sandbox, memory: SharedMemory) -> str:
    """In the supervisor, while the ranks wait. Returns what went wrong, or the empty string."""
    snapshot = Path(folder, _SNAPSHOT)
    deleted, folders, files = [], {}, []
    shutil.rmtree(snapshot, ignore_errors=True)
    try:
        (snapshot / _WRITTEN).mkdir(parents=True)
        for path in _touched(folder, sandbox, memory):
            with contextlib.suppress(FileNotFoundError):  # a worker's fleeting file
                spot, copy = _as_the_job_sees(path, sandbox.layer), f"{snapshot / _WRITTEN}{path}"
                if spot.path != path:  # a link has taken the place of a folder above it
                    continue
                if not spot.mode:
                    deleted.append(path)
                elif stat.S_ISDIR(spot.mode):  # a script may find its latest checkpoint by this time
                    folders[path] = os.stat(spot.actual).st_mtime
                elif stat.S_ISREG(spot.mode) or stat.S_ISLNK(spot.mode):  # a socket or a pipe ends with its process
                    os.makedirs(os.path.dirname(copy), exist_ok=True)
                    shutil.copy2(spot.actual, copy, follow_symlinks=False)
                    files.append(path)
        (snapshot / _INDEX).write_text(json.dumps([deleted, folders, files]))
    except OSError as error:
        return str(error)
    return ""


def written_since(folder: Path, time: float) -> dict[str, int]:
    """The sizes of the snapshot's files that are no older than this, by the job's path."""
    sizes = {}
    with contextlib.suppress(FileNotFoundError):
        for path in json.loads((folder / _SNAPSHOT / _INDEX).read_text())[2]:
            found = os.lstat(f"{folder / _SNAPSHOT / _WRITTEN}{path}")
            if found.st_mtime >= time:
                sizes[path] = found.st_size
    return sizes


def hand_over(earlier: Path, later: Path) -> None:
    """From the scratch folder of a launch that has ended, to that of one that has not begun."""
    if (earlier / _SNAPSHOT).exists():
        (earlier / _SNAPSHOT).rename(later / _SNAPSHOT)
    temporary = earlier / scratch.TEMPORARY
    if temporary.exists():  # a checkpoint may hold a path into it
        temporary.rename(earlier / "spent")
        temporary.symlink_to(later / scratch.TEMPORARY)


def _delete(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def put_back(folder: str) -> None:
    """In the process that is about to become the job, if a snapshot was handed over to this launch."""
    snapshot = Path(folder, _SNAPSHOT)
    if not snapshot.exists():
        return
    deleted, folders, files = json.loads((snapshot / _INDEX).read_text())
    for path in (*deleted, *files):
        _delete(path)
    for path in folders:
        if os.path.islink(path) or not os.path.isdir(path):
            _delete(path)
            os.mkdir(path)
    for path in files:
        shutil.move(f"{snapshot / _WRITTEN}{path}", path)
    for path, time in folders.items():
        with contextlib.suppress(OSError):  # it is another user's
            os.utime(path, (time, time))
