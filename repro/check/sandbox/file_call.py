"""A file call that a job waits in: which paths it names, and how to make it on others."""

from __future__ import annotations

import ctypes
import os
import socket
import struct
from typing import Any

from . import kernel, syscalls
from .copy_on_write import WRITING
from .seccomp import Notification
from .syscalls import Effect

_CURRENT_FOLDER, _NO_FOLLOW, _FOLLOW, _EMPTY_PATH = -100, 0x100, 0x400, 0x1000
_MOST_BYTES = 1 << 16  # of a link's text or an attribute's value


class FileCall:
    """A request, with its arguments by name."""

    def __init__(self, request: Notification) -> None:
        self.request = request
        self.kind = syscalls.BY_NUMBER[request.number]
        self.arguments = list(zip(self.kind.arguments, request.values))

    def value(self, word: str) -> int:
        return dict(self.arguments).get(word, 0)

    @property
    def flags(self) -> int:
        if self.kind.name == "creat":
            return os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        return ctypes.c_int(self.value("flags")).value

    @property
    def writes(self) -> bool:
        if self.kind.effect is Effect.OPEN:
            return bool(self.flags & WRITING)
        return self.kind.effect not in syscalls.ONLY_READING

    @property
    def creates(self) -> bool:
        """Whether this call, which ``writes``, makes its last path if that is missing. Any other then fails."""
        if self.kind.effect is Effect.OPEN:
            return bool(self.flags & os.O_CREAT)
        return self.kind.effect not in (Effect.CHANGE, Effect.REMOVE)

    @property
    def sees_our_mounts(self) -> bool:
        """In a container that the job has started, a path means something else than it does here."""
        theirs = f"/proc/{self.request.thread}"
        return all(os.readlink(f"{theirs}/{link}") == os.readlink(f"/proc/self/{link}") for link in ("ns/mnt", "root"))

    def _open_file(self, descriptor: int) -> str:
        number = ctypes.c_int(descriptor).value
        return f"/proc/{self.request.thread}/" + ("cwd" if number == _CURRENT_FOLDER else f"fd/{number}")

    def paths(self) -> list[tuple[str, bool]]:
        """Each absolute, and with whether a link at its end is followed."""
        found: list[tuple[str, bool]] = []
        folder, at = _CURRENT_FOLDER, self.value("at")
        for word, value in self.arguments:
            if word == "dir":
                folder = value
            elif word == "fd":
                found.append((self._open_file(value), True))
            elif word == "address":
                address = self.request.read(value, ctypes.c_int(self.value("size")).value)
                name = os.fsdecode(address[2:].partition(b"\0")[0])
                if name and struct.unpack("H", address[:2])[0] == socket.AF_UNIX:
                    found.append((os.path.join(self._open_file(folder), name), False))
            elif word in ("path", "name"):
                name = os.fsdecode(self.request.text(value))
                follows = word == "path" and not at & _NO_FOLLOW and not self.flags & (os.O_NOFOLLOW | os.O_EXCL)
                if name:
                    follows = follows or (bool(at & _FOLLOW) and not found)
                    found.append((os.path.join(self._open_file(folder), name), follows))
                elif not value or at & _EMPTY_PATH:
                    found.append((self._open_file(folder), True))
                else:
                    return []  # the kernel refuses an empty name
        return found

    def repeat(self, *paths: str) -> int:
        """Makes the same call on other paths, and gives the job what it returns."""
        remaining, arguments, outputs = list(paths), list[Any](), []
        size = min(self.value("size") & 0xFFFFFFFF, _MOST_BYTES)
        for word, value in self.arguments:
            kind, _, length = word.partition(":")
            if kind in ("path", "name"):
                arguments.append(os.fsencode(remaining.pop(0)))
            elif kind == "text":
                arguments.append(self.request.text(value))
            elif kind == "in" and value:
                arguments.append(self.request.read(value, int(length or size)))
            elif kind == "out" and value:
                arguments.append(ctypes.create_string_buffer(int(length or size)))
                outputs.append((value, arguments[-1], bool(length)))
            else:
                arguments.append(size if kind == "size" else value)
        descriptor = os.open(paths[0], os.O_RDONLY) if self.kind.arguments[0] == "fd" else None
        try:
            if descriptor is not None:
                arguments[0] = descriptor
            result = kernel.syscall(self.request.number, *arguments)
        finally:
            if descriptor is not None:
                os.close(descriptor)
        for address, buffer, whole in outputs:
            self.request.write(address, buffer.raw if whole else buffer.raw[:result])
        return result
