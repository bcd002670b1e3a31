"""The job's own view of the files, where there is no overlay: the real ones, under a tree of copies.

A path that is written is first copied into the scratch folder, and from then on the job sees the copy. A method
fails with the error that the kernel would give, so that a script which is wrong stays wrong.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..probes.sandbox_hooks import COPIES
from .shared_memory import entry_of

KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MOST_LINKS = 40  # the kernel's limit


class Spot(NamedTuple):
    """The job's ``path``, free of links, and the ``actual`` file behind it. ``mode`` is 0 if there is none.

    It is ``diverted`` if the kernel would find something else under the name that the job gave. It ``hides`` what is
    really there if the job has deleted that, or a folder above it.
    """

    path: str
    actual: str
    mode: int
    diverted: bool = False
    hides: bool = False
    has_copy: bool = False


_ROOT = Spot("", "/", stat.S_IFDIR, has_copy=True)


def failure(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _mode(path: str) -> int:
    try:
        return os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _require_write_access(path: str) -> None:
    if not os.access(path, os.W_OK):
        raise failure(errno.EROFS if os.statvfs(path).f_flag & os.ST_RDONLY else errno.EACCES, path)


class CopyOnWrite:
    """``kept`` are the entries of /dev/shm that are copied too. All else in the kernel's folders is written freely."""

    def __init__(self, folder: str, kept: Collection[str] = ()) -> None:
        self._folder, self._kept = folder, kept
        self._copies = os.path.join(folder, COPIES)
        self._gone = os.path.join(folder, "gone")  # has a folder named .gone for each path that was deleted
        self._free = tuple(root + "/" for root in (folder, *KERNEL_FOLDERS))

    def is_free(self, path: str) -> bool:
        if entry_of(path) in self._kept:
            return (path + "/").startswith(self._folder + "/")
        return (path + "/").startswith(self._free)

    def as_the_job_knows(self, actual: str) -> str:
        return actual[len(self._copies) :] if actual.startswith(self._copies + "/") else actual

    def _child(self, parent: Spot, name: str) -> Spot:
        path = f"{parent.path}/{name}"
        if not parent.has_copy:
            return Spot(path, path, _mode(path))
        copy = self._copies + path
        copied = _mode(copy)
        hides = parent.hides or os.path.isdir(f"{self._gone}{path}/.gone")
        real = 0 if hides else _mode(path)
        if hides or (copied and not (stat.S_ISDIR(copied) and stat.S_ISDIR(real))):
            return Spot(path, copy, copied, True, hides, bool(copied))
        return Spot(path, path, real, has_copy=bool(copied))

    def locate(self, path: str, follow: bool = True, process: int = 0) -> Spot:
        """Walks an absolute path as the kernel does. ``process`` is the one that /proc/self means, if not this one."""
        known = self.as_the_job_knows(path)
        names, trail = known.split("/")[::-1], [_ROOT]
        diverted, links = known != path, 0
        while names:
            name = names.pop()
            if name in ("", "."):
                continue
            if not stat.S_ISDIR(trail[-1].mode):
                raise failure(errno.ENOTDIR if trail[-1].mode else errno.ENOENT, known)
            if name == "..":
                trail = trail[:-1] or [_ROOT]
                continue
            if process and trail[-1].path == "/proc" and name in ("self", "thread-self"):
                name = str(process)
            spot = self._child(trail[-1], name)
            diverted = diverted or spot.diverted
            target = self._target(spot) if stat.S_ISLNK(spot.mode) and (follow or names) else ""
            if not target:
                trail.append(spot)
                continue
            links += 1
            if links > _MOST_LINKS:
                raise failure(errno.ELOOP, known)
            diverted = diverted or target.startswith(self._copies + "/")
            names += self.as_the_job_knows(target).split("/")[::-1]
            if target.startswith("/"):
                trail = [_ROOT]
        return trail[-1]._replace(path=trail[-1].path or "/", diverted=diverted)

    def _target(self, link: Spot) -> str:
        """Empty for a link in /proc that stands for a pipe or a deleted file: only the kernel can follow that."""
        target = os.readlink(link.actual)
        if link.path.startswith("/proc/") and not os.path.lexists(os.path.join(os.path.dirname(link.path), target)):
            return ""
        return target

    def _parent(self, spot: Spot) -> Spot:
        return self.locate(os.path.dirname(spot.path))

    def _room_for(self, spot: Spot) -> str:
        copy = self._copies + spot.path
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        return copy

    def to_create(self, spot: Spot) -> str:
        """Where to make a new file, folder or link."""
        if spot.mode:
            raise failure(errno.EEXIST, spot.path)
        if self.is_free(spot.path):
            return spot.path
        _require_write_access(self._parent(spot).actual)
        return self._room_for(spot)

    def to_change(self, spot: Spot, keep_content: bool = True) -> str:
        """The job's own copy of what exists. A folder's copy starts empty."""
        if not spot.mode:
            raise failure(errno.ENOENT, spot.path)
        if self.is_free(spot.path) or spot.actual != spot.path:
            return spot.actual
        copy = self._room_for(spot)
        if stat.S_ISDIR(spot.mode):
            os.makedirs(copy, exist_ok=True)
        elif stat.S_ISLNK(spot.mode):
            os.symlink(os.readlink(spot.path), copy)
        else:
            self._copy_file(spot.path, copy, keep_content and stat.S_ISREG(spot.mode))
        return copy

    def _copy_file(self, real: str, copy: str, keep_content: bool) -> None:
        """A copy that fails half way, as on a full disk, must not pass for the file."""
        draft = os.path.join(self._folder, "draft")
        shutil.copyfile(real if keep_content else os.devnull, draft)
        found = os.stat(real)
        os.utime(draft, ns=(found.st_atime_ns, found.st_mtime_ns))
        os.chmod(draft, stat.S_IMODE(found.st_mode) | (stat.S_IWUSR if os.access(real, os.W_OK) else 0))
        shutil.move(draft, copy)  # it copies where the first Landlock allows no rename across folders

    def to_open(self, spot: Spot, flags: int) -> str:
        """The file to open with these flags of ``os.open``."""
        if not flags & WRITING:
            return spot.actual
        if not spot.mode:
            return self.to_create(spot) if flags & os.O_CREAT else spot.actual
        if flags & os.O_CREAT and flags & os.O_EXCL:
            raise failure(errno.EEXIST, spot.path)
        if stat.S_ISDIR(spot.mode):  # O_TMPFILE, or a mistake that the kernel will name
            return self.to_change(spot)
        if not stat.S_ISREG(spot.mode):
            return spot.actual
        _require_write_access(spot.actual)
        return self.to_change(spot, keep_content=not flags & os.O_TRUNC)

    def touched(self) -> Iterator[str]:
        """The paths that the job has written, made or deleted, and the folders above them."""
        for parent, folders, files in os.walk(self._copies):
            yield from (f"{self.as_the_job_knows(parent + '/')}{name}" for name in (*folders, *files))
        for parent, folders, _ in os.walk(self._gone):
            if ".gone" in folders:
                path = parent[len(self._gone) :]
                yield path
                for real, names, files in os.walk(path) if os.path.isdir(self._copies + path) else ():
                    yield from (os.path.join(real, name) for name in (*names, *files))  # it was made again

    def entries(self, folder: Spot) -> dict[str, Spot]:
        names = set(os.listdir(folder.actual))
        if folder.has_copy:
            names.update(os.listdir(self._copies + folder.path))
        parent = _ROOT if folder.path == "/" else folder
        found = {}
        for name in sorted(names):
            spot = self._child(parent, name)
            if spot.mode:
                found[name] = spot
        return found

    def _require_removable(self, spot: Spot, as_folder: bool) -> None:
        if not spot.mode:
            raise failure(errno.ENOENT, spot.path)
        _require_write_access(self._parent(spot).actual)
        if as_folder != stat.S_ISDIR(spot.mode):
            raise failure(errno.ENOTDIR if as_folder else errno.EISDIR, spot.path)

    def _hide(self, spot: Spot) -> None:
        if not self.is_free(spot.path) and os.path.lexists(spot.path):
            self._room_for(spot)  # only in a folder that has a copy does a walk look for the mark
            os.makedirs(f"{self._gone}{spot.path}/.gone", exist_ok=True)

    def remove(self, spot: Spot, as_folder: bool) -> None:
        self._require_removable(spot, as_folder)
        if as_folder and self.entries(spot):
            raise failure(errno.ENOTEMPTY, spot.path)
        self._hide(spot)
        own = spot.path if self.is_free(spot.path) else self._copies + spot.path
        with contextlib.suppress(FileNotFoundError):
            (os.rmdir if as_folder else os.unlink)(own)

    def _copy_whole(self, spot: Spot) -> str:
        if stat.S_ISDIR(spot.mode) and spot.actual == spot.path and not self.is_free(spot.path):
            for entry in self.entries(spot).values():
                self._copy_whole(entry)
        return self.to_change(spot)

    def rename(self, source: Spot, target: Spot) -> None:
        is_folder = stat.S_ISDIR(source.mode)
        self._require_removable(source, is_folder)
        if source.path == target.path:
            return
        if target.path.startswith(source.path + "/"):
            raise failure(errno.EINVAL, target.path)
        if target.mode and is_folder:
            self.remove(target, as_folder=True)
        elif target.mode:
            self._require_removable(target, as_folder=False)
        destination = self.to_create(target._replace(mode=0))
        if os.path.islink(destination):  # shutil.move would follow it into a folder
            os.unlink(destination)
        shutil.move(self._copy_whole(source), destination)
        self._hide(source)
