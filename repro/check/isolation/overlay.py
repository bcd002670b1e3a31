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
from collections.abc import Iterable

from ..rank.shadow import KERNEL_FOLDERS
from .kernel import checked, libc
from .scratch import folders_in_shared_memory

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
# Devices, sockets and shared memory, which do not work through an overlay.
_LEFT_ALONE = (*KERNEL_FOLDERS, "/run")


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


def _mount_points() -> set[str]:
    with open("/proc/self/mountinfo", errors="surrogateescape") as table:
        return {re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), line.split()[4]) for line in table}


def _divide(folder: str, mounts: set[str], folders: list[str]) -> None:
    """An overlay hides the mounts below it, so a folder that has some is covered entry by entry."""
    if folder != "/" and not any(mount.startswith(folder + "/") for mount in mounts):
        folders.append(folder)
        return
    for entry in os.scandir(folder) if os.access(folder, os.R_OK | os.X_OK) else ():
        if entry.path not in _LEFT_ALONE and entry.is_dir(follow_symlinks=False):
            _divide(entry.path, mounts, folders)


def _own_roots(folders: list[str]) -> list[str]:
    """In a user namespace, an overlay cannot copy a folder of another owner on the way to one of ours."""
    roots = set()
    for place in (os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir()):
        path = os.path.realpath(place)
        while os.path.isdir(path) and path != "/" and os.stat(os.path.dirname(path)).st_uid == os.getuid():
            path = os.path.dirname(path)
        if os.path.isdir(path) and any(path.startswith(folder + "/") for folder in folders):
            roots.add(path)
    return sorted(roots)


def _handle(path: str) -> str:
    """A name for what is at ``path`` now, which later mounts do not hide, and which needs no escaping."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _overlay(folder: str, lower: str, layers: str, unprivileged: bool) -> None:
    layer = f"{layers}/{os.path.basename(tempfile.mkdtemp(dir=layers))}"
    for name in ("upper", "work"):
        os.mkdir(f"{layer}/{name}")
    # The overlay's top folder is ours, which must not let the job write where the user cannot.
    forbidden = 0 if os.access(lower, os.W_OK) else stat.S_IWUSR
    os.chmod(f"{layer}/upper", stat.S_IMODE(os.stat(lower).st_mode) & ~forbidden)
    options = f"lowerdir={lower},upperdir={layer}/upper,workdir={layer}/work"
    _mount("overlay", folder, "overlay", options=options + (",userxattr" if unprivileged else ""))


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


def _freeze_the_rest(writable: list[str]) -> None:
    # These hold only locks and sockets, which flock and container runtimes need.
    volatile = list(filter(os.path.isdir, ("/run/lock", f"/run/user/{os.getuid()}")))
    for folder in volatile:
        _mount(folder, folder, flags=_BIND | _RECURSIVE)
    for mount in _mount_points().difference(volatile):
        if not _is_within(mount, (*writable, *KERNEL_FOLDERS)):
            _freeze(mount)


def _layers(scratch: str, unprivileged: bool) -> str:
    """Where writes go: the scratch folder's disk, or memory if that disk cannot be the top of an overlay."""
    layers, trial = f"{scratch}/layers", f"{scratch}/trial"
    for folder in (layers, trial):
        os.makedirs(folder, exist_ok=True)
    try:
        _overlay(trial, _handle(trial), _handle(layers), unprivileged)
    except OSError:
        _mount("tmpfs", layers, "tmpfs")
        _overlay(trial, _handle(trial), _handle(layers), unprivileged)
    return _handle(layers)


def enter(scratch: str, sealed: bool = True) -> list[str]:
    """Returns the folders that are covered. If ``sealed``, the others are read-only."""
    cwd, unprivileged = os.getcwd(), _unshare()
    folders: list[str] = []
    _divide("/", _mount_points(), folders)
    folders += folders_in_shared_memory()
    folders += _own_roots(folders) if unprivileged else []
    lowers = {}
    for folder in folders:
        with contextlib.suppress(FileNotFoundError):  # here and below: another program has just removed it
            if folder != scratch and os.access(folder, os.X_OK):
                lowers[folder] = _handle(folder)
    real, layers = _handle(scratch), _layers(scratch, unprivileged)
    covered = []
    for folder, lower in lowers.items():
        try:
            _overlay(folder, lower, layers, unprivileged)
            covered.append(folder)
        except OSError:
            with contextlib.suppress(FileNotFoundError):
                _mount(folder, folder, flags=_BIND)
                _freeze(folder)
    _mount(real, scratch, flags=_BIND | _RECURSIVE)
    if sealed:
        _freeze_the_rest([scratch, *covered])
    os.chdir(cwd)
    return covered


@functools.cache
def _knows_one_user() -> bool:
    with open("/proc/self/uid_map") as users:
        return users.read().split()[2:] == ["1"]


def cannot_copy(path: str, covered: list[str]) -> bool:
    """In a user namespace, whether a file or folder of another owner or group lies between an overlay and ``path``."""
    if not _knows_one_user():
        return False
    foreign = False
    while path not in covered:
        if path == "/":
            return False
        found = os.lstat(path)
        foreign = foreign or (found.st_uid, found.st_gid) != (os.getuid(), os.getgid())
        path = os.path.dirname(path)
    return foreign


def takes_writes(covered: list[str]) -> bool:
    """Whether the current folder does. Not if it has mounts below it, or in a user namespace another group."""
    folder = os.getcwd()
    if not _is_within(folder, covered):
        return False
    try:
        os.utime(folder)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
