"""Gives this process a private view of the file system, where every write lands in a scratch folder.

Each folder is covered by an overlay in a new mount namespace, so native code and other programs are held too, and
nothing outside sees a change. What no overlay covers is made read-only. Most containers refuse all that.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import re
import stat
import tempfile
from collections.abc import Iterable, Iterator

from . import shared_memory
from .copy_on_write import KERNEL_FOLDERS
from .kernel import checked, libc
from .shared_memory import SharedMemory

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
# Devices, sockets and shared memory, which do not work through an overlay.
_LEFT_ALONE = (*KERNEL_FOLDERS, "/run")
_OUR_SOURCE = "ddp-repro"  # what the table of mounts calls our own


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    checked(libc.mount(*names, ctypes.c_ulong(flags), options.encode()))


def _unshare() -> bool:
    """Returns whether it took a user namespace to get a mount namespace."""
    user, group = os.getuid(), os.getgid()
    unprivileged = bool(libc.unshare(_NEW_MOUNTS))
    if unprivileged:
        checked(libc.unshare(_NEW_USER | _NEW_MOUNTS))
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)  # without this, the mounts below would be the whole machine's
    return unprivileged


def _mount_points(but_for_ours: bool = False) -> set[str]:
    with open("/proc/self/mountinfo", errors="surrogateescape") as table:
        lines = [line for line in table if not (but_for_ours and f" {_OUR_SOURCE} " in line)]
    return {re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), line.split()[4]) for line in lines}


def _mounts_in(folder: str, mounts: Iterable[str]) -> list[str]:
    """The outermost of those below it."""
    found: list[str] = []
    for mount in sorted(mounts):
        if mount.startswith(folder + "/") and not _is_within(mount, found):
            found.append(mount)
    return found


def beside_a_mount(folder: str) -> str:
    """The end of a sentence that says why no overlay covers this folder, if a mount point is the reason."""
    mounts = _mounts_in(folder, _mount_points(but_for_ours=True))
    return f", beside the mount point {mounts[0]}" if mounts else ""


def _own_roots() -> list[str]:
    """In a user namespace, an overlay cannot copy a folder of another owner on the way to one of ours."""
    roots = set()
    for place in (os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir()):
        path = os.path.realpath(place)
        while os.path.isdir(path) and path != "/" and os.stat(os.path.dirname(path)).st_uid == os.getuid():
            path = os.path.dirname(path)
        if os.path.isdir(path):
            roots.add(path)
    return sorted(roots)


def _handle(path: str) -> str:
    """A name for what is at ``path`` now, which later mounts do not hide, and which needs no escaping."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _overlay(folder: str, lower: str, layers: str, unprivileged: bool) -> str:
    """Returns the folder that takes its writes."""
    layer = f"{layers}/{os.path.basename(tempfile.mkdtemp(dir=layers))}"
    for name in ("upper", "work"):
        os.mkdir(f"{layer}/{name}")
    # The overlay's top folder is ours, which must not let the job write where the user cannot.
    forbidden = 0 if os.access(lower, os.W_OK) else stat.S_IWUSR
    os.chmod(f"{layer}/upper", stat.S_IMODE(os.stat(lower).st_mode) & ~forbidden)
    options = f"lowerdir={lower},upperdir={layer}/upper,workdir={layer}/work"
    _mount(_OUR_SOURCE, folder, "overlay", options=options + (",userxattr" if unprivileged else ""))
    return f"{layer}/upper"


def _is_within(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)


def _freeze(mount: str) -> None:
    try:
        locked = os.statvfs(mount).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    except OSError:  # out of the job's reach too
        return
    try:
        _mount("none", mount, flags=_REMOUNT | _BIND | _READ_ONLY | locked)
    except OSError as error:
        if error.errno != errno.EINVAL:  # a later mount hides this one
            raise


def _layers(scratch: str, unprivileged: bool) -> str:
    """Where writes go: the scratch folder's disk, or memory if that disk cannot be the top of an overlay."""
    layers, trial = f"{scratch}/layers", f"{scratch}/trial"
    for folder in (layers, trial):
        os.makedirs(folder, exist_ok=True)
    try:
        _overlay(trial, _handle(trial), _handle(layers), unprivileged)
    except OSError:
        _mount(_OUR_SOURCE, layers, "tmpfs")
        _overlay(trial, _handle(trial), _handle(layers), unprivileged)
    return _handle(layers)


@functools.cache
def _knows_one_user() -> bool:
    with open("/proc/self/uid_map") as users:
        return users.read().split()[2:] == ["1"]


class Overlay:
    """Making one moves this process into the private view, for good."""

    def __init__(self, scratch: str, memory: SharedMemory) -> None:
        cwd, self._scratch, self._unprivileged = os.getcwd(), scratch, _unshare()
        self._mounts = _mount_points()
        self._real: dict[str, str] = {}  # for each path that is covered, a handle of what lies under it
        self._uppers: dict[str, str] = {}  # for each of them, the folder that takes its writes
        self._uncovered: list[str] = []
        roots = {root: _handle(root) for root in _own_roots()} if self._unprivileged else {}
        real_scratch, self._layers = _handle(scratch), _layers(scratch, self._unprivileged)
        self._cover_shared_files(memory.kept)
        self._cover_entries("/")
        # flock and container runtimes write to the first two.
        for folder in ("/run/lock", f"/run/user/{os.getuid()}", *memory.kept):
            if os.path.isdir(folder) and not os.path.islink(folder):
                self._cover(folder)
        for root, real in roots.items():
            if root not in self._real and _is_within(root, self._real):
                with contextlib.suppress(OSError):
                    self._uppers[root] = _overlay(root, real, self._layers, self._unprivileged)
                    self._real[root] = real
        _mount(real_scratch, scratch, flags=_BIND | _RECURSIVE)
        for mount in _mount_points().difference(self._real):
            is_the_kernels = _is_within(mount, KERNEL_FOLDERS) and not _is_within(mount, self._uncovered)
            if not is_the_kernels and not _is_within(mount, [scratch]):
                _freeze(mount)
        os.chdir(cwd)

    def _cover_entries(self, folder: str) -> None:
        for entry in list(os.scandir(folder)) if os.access(folder, os.R_OK | os.X_OK) else ():
            if entry.path not in _LEFT_ALONE and entry.is_dir(follow_symlinks=False):
                self._cover(entry.path)

    def _cover(self, folder: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # another program has just removed it
            if folder != self._scratch and os.access(folder, os.X_OK):
                self._cover_with_its_mounts(folder)

    def _cover_with_its_mounts(self, folder: str) -> None:
        """An overlay hides the mounts below it, so they are mounted on it again, and covered in turn."""
        real, mounts = _handle(folder), {}
        for mount in _mounts_in(folder, self._mounts):
            with contextlib.suppress(OSError):  # out of the job's reach too
                mounts[mount] = _handle(mount)
        try:
            self._uppers[folder] = _overlay(folder, real, self._layers, self._unprivileged)
        except OSError:  # as in a user namespace, which may not look under another's mount points
            _mount(folder, folder, flags=_BIND | _RECURSIVE)
            self._uncovered.append(folder)
            if _mounts_in(folder, self._mounts):
                self._cover_entries(folder)
            return
        self._real[folder] = real
        for mount, handle in mounts.items():
            _mount(handle, mount, flags=_BIND | _RECURSIVE)
            if os.path.isdir(mount):
                self._cover(mount)

    def _cover_shared_files(self, kept: Iterable[str]) -> None:
        """Each file gives way to the same one in an overlay of its folder, which is mounted out of sight."""
        files = [path for path in kept if os.path.isfile(path) and not os.path.islink(path)]
        view = f"{self._scratch}/shared"
        os.makedirs(view, exist_ok=True)
        try:
            self._uppers[shared_memory.FOLDER] = _overlay(
                view, _handle(shared_memory.FOLDER), self._layers, self._unprivileged
            )
        except OSError:
            view = shared_memory.FOLDER
            self._uncovered += files
        for path in files:
            with contextlib.suppress(FileNotFoundError):
                _mount(os.path.join(view, os.path.basename(path)), path, flags=_BIND)

    def touched(self) -> Iterator[str]:
        """The paths that the job has written, made or deleted, and the folders above them."""
        for folder, upper in self._uppers.items():
            real = self._real.get(folder, folder)
            for parent, folders, files in os.walk(upper):
                within, names = parent[len(upper) :], {*folders, *files}
                # A folder that was deleted and made again hides its old content without a mark for each entry.
                with contextlib.suppress(OSError):
                    names |= set(os.listdir(real + within)).difference(os.listdir(folder + within)) if within else set()
                yield from (f"{folder}{within}/{name}" for name in names)

    def private_path(self) -> str:
        """A new path that no process outside this view can see."""
        folder = f"{self._scratch}/private"
        os.mkdir(folder)
        _mount(_OUR_SOURCE, folder, "tmpfs")
        os.mkdir(f"{folder}/inside")
        return f"{folder}/inside"

    def uncover_socket(self, path: str) -> None:
        """Seen through an overlay, a socket refuses every connection. This mounts the real one in its place."""
        covers = [folder for folder in self._real if _is_within(path, [folder])]
        if covers:
            nearest = max(covers, key=len)
            real = self._real[nearest] + path[len(nearest) :]
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.lstat(real).st_mode) and not os.path.samefile(real, path):
                    _mount(real, path, flags=_BIND)

    def cannot_copy(self, path: str) -> bool:
        """In a user namespace, whether a file or folder of another owner or group lies between an overlay and it."""
        if not _knows_one_user():
            return False
        foreign = False
        while path not in self._real:
            if path == "/":
                return False
            found = os.lstat(path)
            foreign = foreign or (found.st_uid, found.st_gid) != (os.getuid(), os.getgid())
            path = os.path.dirname(path)
        return foreign

    def takes_writes(self, folder: str) -> bool:
        """Not if it is uncovered, or in a user namespace has another group."""
        if not _is_within(folder, self._real) and not _is_within(folder, [shared_memory.FOLDER]):
            return False
        try:
            os.utime(folder)
        except OSError as error:
            return isinstance(error, PermissionError)
        return True
