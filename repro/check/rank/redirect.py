"""Points Python's file functions, and the commonest native writers, at the shadow.

This is the last resort, for a kernel that lets us intercept no system call. It cannot be tight.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import shutil
import sys
import threading
from typing import Any, Callable, Iterator

from . import refusals
from .imports import after_import
from .shadow import Shadow, Spot

_Function = Callable[..., Any]


def replace(owner: Any, name: str, wrapper: _Function) -> None:
    """``wrapper`` gets the original, and then the arguments."""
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


def _flags(mode: str) -> int:
    flags = os.O_RDWR if "+" in mode else 0
    for letter, meaning in (("w", os.O_TRUNC), ("a", os.O_APPEND), ("x", os.O_EXCL)):
        if letter in mode:
            flags |= os.O_CREAT | meaning
    return flags


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike)) and bool(os.fspath(value))


class Redirect:
    def __init__(self, shadow: Shadow, end_the_job: Callable[[str], None]) -> None:
        self._shadow, self._end_the_job = shadow, end_the_job
        self._busy = threading.local()

    @contextlib.contextmanager
    def _real_files(self) -> Iterator[None]:
        before, self._busy.now = getattr(self._busy, "now", False), True
        try:
            yield
        finally:
            self._busy.now = before

    def _guard(self, method: _Function, *keywords: str) -> _Function:
        """Within a method the file functions are the real ones. ``keywords`` name its leading arguments."""

        def wrapper(original: _Function, *args: Any, **kwargs: Any) -> Any:
            if getattr(self._busy, "now", False):
                return original(*args, **kwargs)
            for keyword in keywords[len(args) :]:
                if keyword in kwargs:
                    args += (kwargs.pop(keyword),)
            with self._real_files():
                return method(original, *args, **kwargs)

        return wrapper

    def _locate(self, path: Any, folder: int | None = None, follow: bool = True) -> Spot:
        whole = f"/proc/self/fd/{path}" if isinstance(path, int) else os.fsdecode(path)
        if not os.path.isabs(whole):
            whole = os.path.join(os.getcwd() if folder is None else f"/proc/self/fd/{folder}", whole)
        return self._shadow.locate(whole, follow)

    def only_in_shadow(self, path: str) -> bool:
        """Whether the job has made this file or its folder, so that native code cannot find it."""
        with self._real_files(), contextlib.suppress(OSError, ValueError):
            spot = self._locate(path)
            real_folder = os.path.isdir(os.path.dirname(spot.path))
            return not os.path.lexists(spot.path) and (bool(spot.mode) or not real_folder)
        return False

    def _place(self, path: Any, flags: int, folder: int | None = None, follow: bool = True) -> Any:
        """What to open in place of ``path``."""
        if not _is_path(path):
            return path
        with self._real_files():
            spot = self._locate(path, folder, follow)
            actual = self._shadow.to_open(spot, flags)
        return actual if spot.diverted or actual != spot.path else path

    def _read(self, original: _Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        follow = kwargs.get("follow_symlinks", original.__name__ not in ("lstat", "readlink"))
        try:
            place = self._place(path, os.O_RDONLY, kwargs.get("dir_fd"), follow)
        except OSError:
            if original.__name__ == "access":
                return False
            raise
        return original(place, *args, **kwargs)

    def _change(self, original: _Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        follow = kwargs.get("follow_symlinks", original.__name__ != "lchown")
        spot = self._locate(path, kwargs.get("dir_fd"), follow)
        if isinstance(path, int) and self._shadow.is_free(os.path.realpath(f"/proc/self/fd/{path}")):
            return original(path, *args, **kwargs)
        by_path = getattr(os, original.__name__[1:]) if original.__name__ in ("fchmod", "fchown") else original
        return by_path(self._shadow.to_change(spot), *args, **kwargs)

    def _open(self, original: _Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # it comes back through os.open
            self._busy.now = False
            return original(file, mode, *args, **kwargs)
        place = self._place(file, _flags(mode))
        opened = original(place, mode, *args, **kwargs)
        if place is not file:
            binary: Any = getattr(opened, "buffer", opened)
            getattr(binary, "raw", binary).name = os.fspath(file)
        return opened

    def _os_open(self, original: _Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        place = self._place(path, flags, kwargs.get("dir_fd"), not flags & (os.O_NOFOLLOW | os.O_EXCL))
        return original(place, flags, *args, **kwargs)

    def _create(self, original: _Function, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        return original(self._shadow.to_create(self._locate(path, dir_fd, False)), *args, **kwargs)

    def _symlink(self, original: _Function, text: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        original(text, self._shadow.to_create(self._locate(path, kwargs.get("dir_fd"), False)))

    def _pair(self, source: Any, target: Any, folders: dict[str, Any]) -> tuple[Spot, Spot]:
        first = self._locate(source, folders.get("src_dir_fd"), False)
        return first, self._locate(target, folders.get("dst_dir_fd"), False)

    def _link(self, original: _Function, source: Any, target: Any, **kwargs: Any) -> None:
        old, new = self._pair(source, target, kwargs)
        # To the copy: a second name for the real file would let writes through.
        original(self._shadow.to_change(old), self._shadow.to_create(new), follow_symlinks=False)

    def _rename(self, original: _Function, source: Any, target: Any, **kwargs: Any) -> None:
        old, new = self._pair(source, target, kwargs)
        if self._shadow.is_free(old.path) and self._shadow.is_free(new.path):
            original(old.path, new.path)
        else:
            self._shadow.rename(old, new)

    def _remove(self, original: _Function, path: Any, dir_fd: int | None = None) -> None:
        self._shadow.remove(self._locate(path, dir_fd, False), as_folder=original.__name__ == "rmdir")

    def _list(self, original: _Function, path: Any = ".") -> Any:
        folder = self._locate("." if path is None else path)
        if not (folder.has_copy or folder.diverted):
            return original(path)
        entries = self._shadow.entries(folder)
        encode: _Function = os.fsencode if isinstance(path, bytes) else str
        if original.__name__ == "listdir":
            return [encode(name) for name in entries]
        prefix = os.fspath(path) if _is_path(path) else ""
        found = []
        for home in {os.path.dirname(spot.actual) for spot in entries.values()}:
            for entry in list(original(home)):
                if entry.name in entries and entries[entry.name].actual == entry.path:
                    found.append(_Entry(entry, encode(entry.name), prefix))
        return _Entries(found)

    def _connect(self, original: _Function, database: Any, *args: Any, **kwargs: Any) -> Any:
        from urllib.parse import quote, unquote, urlsplit

        name, flags = os.fsdecode(database), os.O_RDWR | os.O_CREAT
        if name.startswith("file:"):
            uri = urlsplit(name)
            if uri.path not in ("", ":memory:") and "mode=memory" not in uri.query:
                place = self._place(unquote(uri.path), os.O_RDONLY if "mode=ro" in uri.query else flags)
                database = f"file:{quote(place)}?{uri.query}"
        elif name != ":memory:":
            with contextlib.suppress(PermissionError):  # sqlite then opens it for reading
                database = self._place(database, flags)
        return original(database, *args, **kwargs)

    def _native(self, module: str, name: str, position: int, keyword: str, mode: str) -> None:
        """``name`` is a function or a method whose native code opens the path at that position or keyword."""

        def place(path: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if not _is_path(path) or "://" in os.fsdecode(path) or kwargs.get("filesystem"):
                return path
            chosen = mode or kwargs.get("mode") or (*args[position + 1 :], "r")[0]
            actual = self._place(path, _flags(chosen))
            return os.fsencode(actual) if isinstance(path, bytes) else actual

        def patch() -> None:
            holder, _, attribute = name.rpartition(".")
            with contextlib.suppress(AttributeError, TypeError):  # another release, or a class that is sealed
                owner = getattr(sys.modules[module], holder) if holder else sys.modules[module]
                original = getattr(owner, attribute)

                @functools.wraps(original, updated=())
                def redirected(*args: Any, **kwargs: Any) -> Any:
                    if keyword in kwargs:
                        kwargs[keyword] = place(kwargs[keyword], args, kwargs)
                    elif len(args) > position:
                        args = (*args[:position], place(args[position], args, kwargs), *args[position + 1 :])
                    return original(*args, **kwargs)

                setattr(owner, attribute, redirected)

        after_import(module, patch)

    def _raw_file_class(self) -> type:
        place = self._place

        class AnyRawFile(type):
            def __instancecheck__(cls, instance: Any) -> bool:
                return isinstance(instance, original) if cls is FileIO else super().__instancecheck__(instance)

        original = io.FileIO

        class FileIO(io.FileIO, metaclass=AnyRawFile):  # type: ignore[metaclass]
            def __init__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
                super().__init__(place(file, _flags(mode)), mode, *args, **kwargs)

        return FileIO

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Another program is out of reach, so one that is known to change files is never started."""
        command = refusals.harmful_command(event, arguments)
        if command:
            self._end_the_job(f"run `{command[:200]}`")

    def install(self) -> None:
        for method, keywords, names in (
            (self._read, ("path",), "stat lstat access readlink chdir listxattr getxattr statvfs"),
            (self._change, ("path",), "chmod utime truncate chown lchown setxattr removexattr"),
            (self._change, ("fd",), "fchmod fchown"),
            (self._os_open, ("path", "flags"), "open"),
            (self._create, ("path",), "mkdir mkfifo mknod"),
            (self._remove, ("path",), "remove unlink rmdir"),
            (self._rename, ("src", "dst"), "rename replace"),
            (self._symlink, ("src", "dst"), "symlink"),
            (self._link, ("src", "dst"), "link"),
            (self._list, ("path",), "listdir scandir"),
        ):
            for name in filter(vars(os).__contains__, names.split()):
                replace(os, name, self._guard(method, *keywords))
        replace(os, "getcwd", self._guard(lambda original: self._shadow.as_the_job_knows(original())))
        for owner in (builtins, io):
            replace(owner, "open", self._guard(self._open, "file", "mode"))
        io.FileIO = self._raw_file_class()  # type: ignore[misc, assignment]
        shutil._use_fd_functions = False  # type: ignore[attr-defined]  # not every system has /proc/self/fd
        _refresh_pathlib()
        connect = self._guard(self._connect, "database")
        after_import("_sqlite3", lambda: replace(sys.modules["_sqlite3"], "connect", connect))
        for native in _NATIVE:
            self._native(*native)
        sys.addaudithook(self._audit)


# An empty mode stands for the argument after the path.
_NATIVE = (
    ("torch.serialization", "save", 1, "f", "w"),
    ("torch.jit._script", "RecursiveScriptModule.save", 1, "f", "w"),
    ("torch.jit._serialization", "save", 1, "f", "w"),
    ("torch.jit._serialization", "load", 0, "f", "r"),
    ("safetensors", "serialize_file", 1, "filename", "w"),
    ("safetensors", "safe_open", 0, "filename", "r"),
    ("tokenizers", "Tokenizer.save", 1, "path", "w"),
    ("torch.distributed", "FileStore.__init__", 1, "file_name", "a"),
    ("h5py._hl.files", "make_fid", 0, "name", ""),
    ("pyarrow", "memory_map", 0, "path", ""),
    ("pyarrow.parquet.core", "ParquetWriter.__init__", 1, "where", "w"),
    ("pyarrow.parquet.core", "read_table", 0, "source", "r"),
)


def _refresh_pathlib() -> None:
    """Up to Python 3.10 it keeps the functions that it found when it was imported."""
    accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)
    for name, function in list(vars(accessor).items()) if accessor else ():
        if isinstance(function, type(len)):
            setattr(accessor, name, getattr(io if "io" in function.__module__ else os, function.__name__))


class _Entry:
    """An entry of either tree, under the path that the script knows."""

    def __init__(self, entry: Any, name: Any, folder: Any) -> None:
        self._entry, self.name, self.path = entry, name, os.path.join(folder, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self.path


class _Entries:
    """What ``os.scandir`` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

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
