"""The folder that holds the environments: bounded in size, and shared safely between commands.

A command holds a shared lock on each environment that it uses. Building and removing happen under one more lock,
for the whole cache, so two builds never count on the same free space.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import cattrs
import platformdirs
from cattrs.preconf.json import make_converter

from ..core.errors import BadInput, CannotRun
from .uv_tool import Uninstallable, cause, uv

GB = 10**9
DEFAULT_LIMIT_GB = 30  # room for a search of torch: about five releases, of up to 7 GB each
SPARE = GB // 5  # left free, so that the run has room for its own files
_KEY = re.compile(r"[0-9a-f]{16}")
_RECORD = "stack.json"  # written last, so a folder without it is half built

JSON = make_converter()
UNREADABLE = (ValueError, KeyError, TypeError, cattrs.BaseValidationError)  # a record that a kill cut short

Progress = Callable[[str], None]


def key_of(identity: str) -> str:
    """The name of a folder and its lock. 64 bits keep apart all that one cache will ever hold."""
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class _BuildRecord:
    title: str
    python: str
    packages: Mapping[str, str]


@dataclass(frozen=True)
class Stack:
    """A built environment. ``used`` is when it was last taken, in seconds since the epoch.

    ``modules`` are those of the package under test, if it is a checkout and so has no metadata to name them.
    """

    folder: Path
    title: str
    python: str
    packages: Mapping[str, str]
    used: float
    modules: tuple[str, ...] = ()

    @property
    def interpreter(self) -> Path:
        return self.folder / "bin" / "python"


def disk_usage(*folders: Path) -> int:
    """Bytes on disk. Environments and downloads share files by hard links, which count once."""
    seen: dict[int, int] = {}
    pending: list[str | Path] = list(folders)
    while pending:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                elif entry.inode() not in seen:
                    seen[entry.inode()] = entry.stat(follow_symlinks=False).st_blocks * 512  # POSIX's unit
    return sum(seen.values())


@dataclass(frozen=True)
class Cache:
    root: Path
    limit: int

    @classmethod
    def configured(cls) -> Cache:
        root = Path(os.environ.get("DDP_REPRO_CACHE") or platformdirs.user_cache_dir("ddp-repro"))
        text = os.environ.get("DDP_REPRO_CACHE_GB") or str(DEFAULT_LIMIT_GB)
        with contextlib.suppress(ValueError):
            if 0 < float(text) < math.inf:
                return cls(root.expanduser().absolute(), int(float(text) * GB))
        raise BadInput(f"DDP_REPRO_CACHE_GB is {text!r}. Give a positive number of gigabytes, such as 30.")

    @property
    def downloads(self) -> Path:
        """uv's cache. It is our own, because freeing space means cleaning it."""
        return self.root / "uv-downloads"

    def folder(self, key: str) -> Path:
        return self.root / "environments" / key

    def search_folder(self, key: str) -> Path:
        return self.root / "searches" / key

    def searches(self) -> list[Path]:
        return _keyed(self.root / "searches")

    def size(self) -> int:
        """The files directly in uv's folder are its lock and markers, which some releases keep when they clean."""
        return disk_usage(self.root / "environments", *filter(Path.is_dir, self.downloads.glob("*")))

    @contextlib.contextmanager
    def lock(self, name: str, mode: int, waiting: Callable[[], None] | None = None) -> Iterator[int]:
        """Raises ``BlockingIOError`` if it is taken, unless there is a ``waiting`` to call. Death releases it."""
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        with open(self.root / "locks" / name, "a+") as file:
            try:
                fcntl.flock(file, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                if waiting is None:
                    raise
                waiting()
                fcntl.flock(file, mode)
            yield file.fileno()

    def changing(self, progress: Progress) -> contextlib.AbstractContextManager[int]:
        return self.lock("cache", fcntl.LOCK_EX, lambda: progress("waiting for another command to finish building"))

    def using(self, key: str) -> contextlib.AbstractContextManager[int]:
        return self.lock(key, fcntl.LOCK_SH, lambda: None)

    def in_use(self, stack: Stack) -> bool:
        with contextlib.suppress(BlockingIOError), self.lock(stack.folder.name, fcntl.LOCK_EX):
            return False
        return True

    def find(self, key: str) -> Stack | None:
        folder = self.folder(key)
        try:
            record = JSON.loads((folder / _RECORD).read_bytes(), _BuildRecord)
            used = (folder / _RECORD).stat().st_mtime
        except (OSError, *UNREADABLE):
            return None
        stack = Stack(folder, record.title, record.python, record.packages, used)
        return stack if stack.interpreter.exists() else None  # its Python may have been removed

    def record(self, key: str, title: str, python: str, packages: Mapping[str, str]) -> None:
        (self.folder(key) / _RECORD).write_text(JSON.dumps(_BuildRecord(title, python, packages)))

    def touch(self, key: str) -> None:
        (self.folder(key) / _RECORD).touch()

    def stacks(self) -> list[Stack]:
        """The least recently used first."""
        found = []
        for folder in _keyed(self.root / "environments"):
            if stack := self.find(folder.name):
                found.append(stack)
        return sorted(found, key=lambda stack: stack.used)

    def lacking(self, packages: Mapping[str, str]) -> list[str]:
        """The names of those that no environment has at that version."""
        absent = set(packages.items())
        for stack in self.stacks():
            absent.difference_update(stack.packages.items())
        return sorted(dict(absent))

    def discard(self, key: str) -> None:
        (self.folder(key) / _RECORD).unlink(missing_ok=True)
        shutil.rmtree(self.folder(key), ignore_errors=True)

    def make_room(self, needed: int, progress: Progress) -> None:
        """Evict until ``needed`` more bytes fit the limit and the disk. Call it while ``changing``.

        What is in use stays, even beyond the limit.
        """
        self._sweep()
        idle = [stack for stack in self.stacks() if not self.in_use(stack)]
        if self._free() < needed + SPARE and self._free() + self.size() < needed + SPARE:
            raise self._full(needed)  # evicting would lose the environments and still not help
        while self._free() < needed + SPARE or self.size() + needed > self.limit:
            if not idle:
                self._clean_downloads()
                break
            if self._evict(stack := idle.pop(0)):
                progress(f"removed the environment for {stack.title}, to make room")
                if orphans := self.lacking(stack.packages):
                    self._clean_downloads(orphans)
        if self._free() < needed + SPARE:
            raise self._full(needed)

    def clear(self, progress: Progress) -> list[Stack]:
        """Remove all that no command is using, and return the environments that stay."""
        with self.changing(progress):
            self._sweep()
            kept = [stack for stack in self.stacks() if not self._evict(stack)]
            self._clean_downloads()
            for folder in self.searches():
                with contextlib.suppress(BlockingIOError), self.lock(folder.name, fcntl.LOCK_EX):
                    shutil.rmtree(folder)
        return kept

    def _evict(self, stack: Stack) -> bool:
        with contextlib.suppress(BlockingIOError), self.lock(stack.folder.name, fcntl.LOCK_EX):
            self.discard(stack.folder.name)
            return True
        return False

    def _sweep(self) -> None:
        """Remove what killed builds left."""
        for folder in _keyed(self.root / "environments"):
            if not self.find(folder.name):
                self.discard(folder.name)

    def _clean_downloads(self, packages: Iterable[str] = ()) -> None:
        # An environment's files are hard links into the downloads: space is freed only when both are gone.
        try:
            uv("cache", "clean", "--cache-dir", self.downloads, *packages)
        except Uninstallable as error:  # no release is to blame for this
            raise CannotRun(f"cannot clean {self.downloads}; remove it by hand. {cause(str(error))}") from None

    def _free(self) -> int:
        return shutil.disk_usage(self.root).free

    def _full(self, needed: int) -> CannotRun:
        return CannotRun(
            f"the disk is too full: the environment needs about {(needed + SPARE) / GB:.1f} GB, and {self.root} has "
            f"{self._free() / GB:.1f} GB free. Free some space, or set DDP_REPRO_CACHE to a folder on a larger disk."
        )


def _keyed(parent: Path) -> list[Path]:
    """Only folders with names like ours: the cache may have been pointed at a folder with other things in it."""
    return sorted(folder for folder in parent.glob("*") if _KEY.fullmatch(folder.name) and folder.is_dir())
