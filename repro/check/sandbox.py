"""Runs a command in a private view of the file system, where every write lands in a scratch folder.

    python -I sandbox.py FOLDER COMMAND ...

Each folder is covered by an overlay in a new mount namespace, so native code and other programs are held too, and
nothing outside the command sees a change. Where Linux refuses that, as in most containers, the command runs as it
is; its Python processes find no marker, and shield themselves (``inside/shield.py``).
"""

from __future__ import annotations

import ctypes
import os
import re
import signal
import stat
import sys
import tempfile

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
# Devices, sockets and shared memory, which do not work through an overlay.
_LEFT_ALONE = ("/proc", "/sys", "/dev", "/run")
_libc = ctypes.CDLL(None, use_errno=True)


def _call(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _call(_libc.mount(*names, ctypes.c_ulong(flags), options.encode()))


def _unshare() -> bool:
    """Returns whether it took a user namespace to get a mount namespace."""
    user, group = os.getuid(), os.getgid()
    unprivileged = bool(_libc.unshare(_NEW_MOUNTS))
    if unprivileged:
        _call(_libc.unshare(_NEW_USER | _NEW_MOUNTS))
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)  # without this, the mounts below would be the whole machine's
    return unprivileged


def _mount_points() -> set[str]:
    with open("/proc/self/mountinfo", errors="surrogateescape") as table:
        return {re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), line.split()[4]) for line in table}


def _divide(folder: str, mounts: set[str], folders: list[str], files: list[str]) -> None:
    """An overlay hides the mounts below it, so a folder that has some is covered entry by entry."""
    if folder != "/" and not any(mount.startswith(folder + "/") for mount in mounts):
        folders.append(folder)
        return
    for entry in os.scandir(folder) if os.access(folder, os.R_OK | os.X_OK) else ():
        if entry.path not in _LEFT_ALONE and entry.is_dir(follow_symlinks=False):
            _divide(entry.path, mounts, folders, files)
        elif entry.is_file(follow_symlinks=False) and os.access(entry.path, os.W_OK):
            files.append(entry.path)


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
    os.chmod(f"{layer}/upper", stat.S_IMODE(os.stat(lower).st_mode))
    options = f"lowerdir={lower},upperdir={layer}/upper,workdir={layer}/work"
    _mount("overlay", folder, "overlay", options=options + (",userxattr" if unprivileged else ""))


def _freeze(path: str) -> None:
    _mount(path, path, flags=_BIND)
    locked = os.statvfs(path).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    _mount("none", path, flags=_REMOUNT | _BIND | _READ_ONLY | locked)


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


def enter(scratch: str) -> None:
    cwd, unprivileged = os.getcwd(), _unshare()
    folders: list[str] = []
    files: list[str] = []
    _divide("/", _mount_points(), folders, files)
    folders += _own_roots(folders) if unprivileged else []
    lowers = {folder: _handle(folder) for folder in folders if os.access(folder, os.X_OK)}
    real, layers = _handle(scratch), _layers(scratch, unprivileged)
    for folder, lower in lowers.items():
        try:
            _overlay(folder, lower, layers, unprivileged)
        except OSError:
            _freeze(folder)
    for file in files:
        _freeze(file)
    _mount(real, scratch, flags=_BIND | _RECURSIVE)
    os.chdir(cwd)
    if _takes_writes(cwd, folders):
        os.makedirs(f"{scratch}/sandboxed", exist_ok=True)
        _mount("tmpfs", f"{scratch}/sandboxed", "tmpfs")
        os.mkdir(f"{scratch}/sandboxed/yes")


def _takes_writes(folder: str, covered: list[str]) -> bool:
    """Not if it has mounts below it, or in a user namespace another group. Python's shield then goes on top."""
    if not any(f"{folder}/".startswith(f"{root}/") for root in covered):
        return False
    try:
        os.utime(folder)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _can_enter(scratch: str) -> bool:
    """Tried in a child, because a namespace that is half built cannot be left."""
    child = os.fork()
    if not child:
        try:
            enter(scratch)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def main(scratch: str, *command: str) -> None:
    if sys.platform == "linux" and os.environ.get("DDP_REPRO_SANDBOX") != "0" and _can_enter(scratch):
        enter(scratch)
        os.mkdir(f"{scratch}/entered")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"cannot start {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(*sys.argv[1:])
