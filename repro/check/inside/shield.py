"""Keeps the job's writes away from the user's files where the kernel cannot (see ``check/sandbox.py``).

A path that is written is first copied into a shadow tree, and from then on every process of the job sees the copy.
This covers Python's own file functions, torch.save and safetensors; not other native code or programs.
"""

from __future__ import annotations

import builtins
import errno
import functools
import io
import os
import shutil
import stat
import sys
import threading
from typing import Any, Callable

from .start import after_import

# Exists only in the mount namespace of the sandbox.
SANDBOXED = "sandboxed/yes"
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_UNSHIELDED = ("/dev/", "/proc/", "/sys/")


def _replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    class Patched:
        """Not a function, which pathlib would bind as a method up to Python 3.10."""

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        def __reduce__(self) -> Any:
            return name

    patched = functools.update_wrapper(Patched(), original)
    patched.__module__ = owner.__name__
    setattr(owner, name, patched)


def _move_across_mounts(original: Callable[..., None], source: Any, target: Any, **kwargs: Any) -> None:
    """The sandbox splits one file system into several, and cannot rename a folder that was there before."""
    try:
        original(source, target, **kwargs)
    except OSError as error:
        if error.errno != errno.EXDEV or kwargs:
            raise
        if os.path.isdir(source) and not os.path.islink(source):
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(source)
        else:
            shutil.copy2(source, target, follow_symlinks=False)
            os.unlink(source)


class _Shadow:
    """``copies`` mirrors what was written, and ``gone`` has a folder named ``.gone`` for each path deleted."""

    def __init__(self, folder: str) -> None:
        self._free = (*_UNSHIELDED, os.path.realpath(folder) + "/")
        self._copies, self._gone = os.path.join(folder, "shadow"), os.path.join(folder, "gone")
        self._busy = threading.local()

    def _guard(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Within a method the file functions are the real ones, and its first argument is an absolute path."""

        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if getattr(self._busy, "now", False):
                return original(*args, **kwargs)
            keyword = next((name for name in ("file", "path", "src") if name in kwargs), None)
            path, rest = (args[0], args[1:]) if args else (kwargs.pop(keyword) if keyword else ".", ())
            if not isinstance(path, (str, bytes, os.PathLike)) or not os.fspath(path):
                return original(path, *rest, **kwargs)
            self._busy.now = True
            try:
                whole = self._absolute(path, kwargs.get("dir_fd") or kwargs.get("src_dir_fd"))
                if (whole + "/").startswith(self._free) and method != self._rename:
                    return original(path, *rest, **kwargs)
                return method(original, path, whole, *rest, **kwargs)
            finally:
                self._busy.now = False

        return wrapper

    def _absolute(self, path: Any, folder: int | None = None) -> str:
        path = os.path.join(f"/proc/self/fd/{folder}" if folder else os.getcwd(), os.fsdecode(path))
        head, tail = os.path.split(path.rstrip("/") or "/")
        whole = os.path.normpath(os.path.join(os.path.realpath(head), tail))
        return whole[len(self._copies) :] if whole.startswith(self._copies + "/") else whole

    def _deleted(self, path: str) -> bool:
        while path != "/":
            if os.path.isdir(f"{self._gone}{path}/.gone"):
                return True
            path = os.path.dirname(path)
        return False

    def _seen(self, path: str) -> str:
        """Where the job finds this path."""
        copy = self._copies + path
        if self._deleted(path) or (os.path.lexists(copy) and not (os.path.isdir(copy) and os.path.isdir(path))):
            return copy
        return path

    def _writable(self, path: str, keep: bool = True) -> str:
        if (path + "/").startswith(self._free):
            return path
        copy, seen = self._copies + path, self._seen(path)
        if os.path.isdir(self._seen(os.path.dirname(path))):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            if seen == path and os.path.isdir(path):
                os.makedirs(copy, exist_ok=True)
            elif seen == path and keep and os.path.isfile(path):
                shutil.copyfile(path, copy)
        return copy

    def _read(self, original: Callable[..., Any], given: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        seen = self._seen(path)
        return original(given if seen == path else seen, *args, **kwargs)

    def _change(self, original: Callable[..., Any], given: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        return original(self._writable(self._resolved(path)), *args, **kwargs)

    def _resolved(self, path: str) -> str:
        """A link that the job made may point at a real file."""
        return self._absolute(os.path.realpath(self._seen(path)))

    def _open(self, original: Callable[..., Any], given: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        mode = args[0] if args else kwargs.get("mode", "r") if "flags" not in kwargs else kwargs["flags"]
        writes = mode & _WRITING if isinstance(mode, int) else set(mode) & set("wax+")
        if kwargs.get("opener"):  # it comes back through os.open
            self._busy.now = False
            return original(given, *args, **kwargs)
        path = self._resolved(path)
        special = os.path.exists(path) and not os.path.isfile(path)
        if not writes or special:
            return self._read(original, given, path, *args, **kwargs)
        return original(self._writable(path, keep=isinstance(mode, int) or "w" not in mode), *args, **kwargs)

    def _mkdir(self, original: Callable[..., Any], given: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        if os.path.lexists(self._seen(path)):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), given)
        return original(self._writable(path), *args, **kwargs)

    def _remove(self, original: Callable[..., Any], given: Any, path: str, **kwargs: Any) -> None:
        os.lstat(self._seen(path))
        copy = self._copies + path
        if os.path.lexists(copy):
            shutil.rmtree(copy) if stat.S_ISDIR(os.lstat(copy).st_mode) else os.unlink(copy)
        if os.path.lexists(path):
            os.makedirs(f"{self._gone}{path}/.gone", exist_ok=True)

    def _rename(self, original: Callable[..., Any], given: Any, path: str, dst: Any, **kwargs: Any) -> None:
        target = self._writable(self._absolute(dst, kwargs.get("dst_dir_fd")), keep=False)
        if os.path.isdir(path) and not self._deleted(path) and not (path + "/").startswith(self._free):
            shutil.copytree(path, target, symlinks=True, dirs_exist_ok=True)
            shutil.copytree(self._writable(path), target, symlinks=True, dirs_exist_ok=True)
        else:
            original(self._writable(path), target)
        if os.path.lexists(path):
            self._remove(original, given, path)

    def _list(self, original: Callable[..., Any], given: Any, path: str) -> Any:
        if not os.path.lexists(self._copies + path) and not os.path.lexists(self._gone + path):
            return original(given)
        os.stat(self._seen(path))
        homes = [home for home in (path, self._copies + path) if os.path.isdir(home)]
        entries = {entry.name: entry for home in homes for entry in list(os.scandir(home))}
        names = [name for name in entries if os.path.lexists(self._seen(os.path.join(path, name)))]
        return (
            names
            if original.__name__ == "listdir"
            else _Entries(_Entry(entries[n], os.path.join(os.fsdecode(given), n)) for n in names)
        )

    def _link(self, original: Callable[..., Any], source: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        if original.__name__ == "link":  # a second name for the real file would let writes through
            source = self._guard(self._change)(lambda path: path, source)
        return self._guard(self._change)(lambda path: original(source, path, *args, **kwargs), target)

    def _save(self, original: Callable[..., Any], values: Any, *args: Any, **kwargs: Any) -> Any:
        keyword = next((name for name in ("f", "filename") if name in kwargs), None)
        target, rest = (kwargs.pop(keyword), args) if keyword else (args[0], args[1:])
        place = self._guard(self._change)(lambda path: path, target)
        return original(values, place, *rest, **kwargs)

    def install(self) -> None:
        methods: dict[Callable[..., Any], tuple[str, ...]] = {
            self._read: ("stat", "lstat", "access", "readlink", "chdir", "listxattr", "getxattr"),
            self._change: ("chmod", "utime", "truncate", "mkfifo", "chown", "setxattr", "removexattr"),
            self._open: ("open",),
            self._mkdir: ("mkdir",),
            self._remove: ("remove", "unlink", "rmdir"),
            self._rename: ("rename", "replace"),
            self._list: ("listdir", "scandir"),
        }
        for method, names in methods.items():
            for name in filter(vars(os).__contains__, names):
                _replace(os, name, self._guard(method))
        for name in ("symlink", "link"):
            _replace(os, name, self._link)
        for owner in (builtins, io):
            _replace(owner, "open", self._guard(self._open))
        shutil._use_fd_functions = False  # type: ignore[attr-defined]  # rmtree must go by path to see both trees
        accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)  # up to 3.10 it keeps the originals
        for name, function in list(vars(accessor).items()) if accessor else ():
            if isinstance(function, type(len)):
                setattr(
                    accessor,
                    name,
                    getattr(sys.modules["io" if "io" in function.__module__ else "os"], function.__name__),
                )

        def native(module: str, name: str, wrapper: Callable[..., Any]) -> None:
            after_import(module, lambda: _replace(sys.modules[module], name, wrapper))

        native("torch", "save", self._save)
        native("sqlite3", "connect", self._guard(self._connect))
        native("safetensors", "serialize_file", self._save)
        native("safetensors", "safe_open", self._guard(self._read))

    def _connect(self, original: Callable[..., Any], given: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        named = os.fsdecode(given) != ":memory:" and not kwargs.get("uri")
        return original(self._writable(path) if named else given, *args, **kwargs)


class _Entry:
    """An entry of either tree, under the path that the script knows."""

    def __init__(self, entry: Any, path: str) -> None:
        self._entry, self.path = entry, path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> str:
        return self.path


class _Entries:
    """What ``os.scandir`` returns."""

    def __init__(self, entries: Any) -> None:
        self._entries = iter(list(entries))

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def install(folder: str) -> None:
    if os.path.exists(os.path.join(folder, SANDBOXED)):
        for name in ("rename", "replace"):
            _replace(os, name, _move_across_mounts)
    else:
        # Sockets and file stores are made by native code, so temporary files need a real folder.
        os.environ["TMPDIR"] = os.path.join(folder, "tmp")
        os.makedirs(os.environ["TMPDIR"], exist_ok=True)
        _Shadow(folder).install()
