"""Answers a job's file calls, from any language or program, so that it sees the copy-on-write layer.

A call that does not touch a copy goes on to the kernel. One that does is carried out here, on the copy. One that
cannot be is left waiting: the job gets no error to crash on or to ignore, and the controller ends it there.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import struct
from pathlib import Path

from . import kernel, overlay, ptrace_chdir, refusals
from .allowed import other_nodes
from .copy_on_write import CopyOnWrite, Spot, failure
from .file_call import FileCall
from .overlay import Overlay
from .seccomp import Notification
from .shared_memory import SharedMemory, entry_of
from .syscalls import Effect

_REMOVE_FOLDER, _NO_REPLACE = 0x200, 1
_ENTRY = struct.Struct("=QqHB")  # struct linux_dirent64, up to the name
_HANDLER_FLAGS, _RESTART = 8, 0x10000000  # an offset in struct sigaction, and SA_RESTART
_VERBS = {
    Effect.OPEN: "write to",
    Effect.CHANGE: "change",
    Effect.CREATE: "create",
    Effect.SPECIAL: "make a pipe or socket at",
    Effect.LINK: "make a link at",
    Effect.REMOVE: "delete",
    Effect.RENAME: "rename a file to",
}


class _Unredirectable(Exception):
    """Its message says what the job was about to do."""


class _Answered(Exception):
    """The job has its answer already."""


def _directory_entry(name: str, actual: str) -> bytes:
    found, text = os.lstat(actual), os.fsencode(name)
    length = (_ENTRY.size + len(text) + 8) // 8 * 8  # a zero ends the name, and entries are aligned
    return (_ENTRY.pack(found.st_ino, 0, length, stat.S_IFMT(found.st_mode) >> 12) + text).ljust(length, b"\0")


def _make_handler_restart_calls(call: FileCall) -> None:
    """A call that waits for us can be interrupted, so a ``stat`` would fail because a child has ended.

    Shells and DataLoaders handle SIGCHLD. Other signals are left alone, since a timeout relies on interrupting.
    """
    if handler := call.value("in"):
        with contextlib.suppress(OSError, struct.error):
            (flags,) = struct.unpack("Q", call.request.read(handler + _HANDLER_FLAGS, 8))
            call.request.write(handler + _HANDLER_FLAGS, struct.pack("Q", flags | _RESTART))


class Files:
    """What an overlay covers needs no copy from the ``layer``, and a write to anything else ends the job."""

    def __init__(self, scratch: str, layer: CopyOnWrite, mounted: Overlay | None, memory: SharedMemory) -> None:
        self._scratch, self._layer, self._overlay, self._memory = scratch, layer, mounted, memory
        self._listings: dict[tuple[int, str], dict[int, list[bytes]]] = {}

    def serve(self, request: Notification) -> None:
        call = FileCall(request)
        try:
            paths = call.paths()
        except (OSError, OverflowError, struct.error):  # a bad address, or a process that hides its memory
            return request.answer(None)
        try:
            request.answer(self._carry_out(call, paths))
        except _Answered:
            pass
        except _Unredirectable as action:
            refusals.record_write(self._scratch, request.program, str(action))
        except OSError as error:
            if not self._overlay:
                request.answer(0, error.errno or errno.EIO)
            else:  # under an overlay the kernel sees the same files, and has the last word
                request.answer(None)

    def _carry_out(self, call: FileCall, paths: list[tuple[str, bool]]) -> int | None:
        """Returns the call's result, or None to leave it to the kernel."""
        if call.kind.effect is Effect.HANDLE:
            _make_handler_restart_calls(call)
            return None
        if call.kind.effect is Effect.WHERE:
            return self._current_folder(call)
        if self._overlay and not call.sees_our_mounts:  # its mounts are made from ours, and hold as well
            return None
        spots = [self._layer.locate(path, follow, call.request.thread) for path, follow in paths]
        if not spots:
            return None
        effect, spot = call.kind.effect, spots[-1]
        if effect is Effect.LIST:
            return self._list(call, spot)
        if effect is Effect.OPEN:
            self._listings.pop((call.request.thread, spot.path), None)  # one that was not read to its end
        if effect is Effect.ENTER:
            self._require_reachable(call, paths[0][0], spot)
            return None
        if call.writes:
            self._keep_shared_memory(call, spots)
        if call.writes and stat.S_ISBLK(spot.mode):
            raise _Unredirectable(f"{_VERBS[effect]} the disk {spot.path}")
        if self._overlay:
            for each in reversed(spots):
                self._require_overlay(call, each, self._overlay)
            return None
        harmless = not call.writes or all(self._layer.is_free(each.path) for each in spots)
        if harmless and not any(each.diverted for each in spots):
            return None
        if effect is Effect.OPEN:
            return self._open(call, spot)
        if effect is Effect.INSPECT:
            return call.repeat(spot.actual)
        if effect is Effect.CHANGE:
            return call.repeat(self._layer.to_change(spot))
        if effect is Effect.CREATE:
            return self._create(call, spot)
        if effect is Effect.LINK:
            return call.repeat(self._layer.to_change(spots[0]), self._layer.to_create(spot))
        if effect is Effect.REMOVE:
            self._layer.remove(spot, call.kind.name == "rmdir" or bool(call.value("at") & _REMOVE_FOLDER))
            return 0
        if effect is Effect.RENAME:
            return self._rename(call, spots[0], spot)
        self._layer.to_create(spot)  # fails as the kernel would
        raise _Unredirectable(f"{_VERBS[effect]} {spot.path}")

    def _keep_shared_memory(self, call: FileCall, spots: list[Spot]) -> None:
        effect = call.kind.effect
        if call.creates and not spots[-1].mode:
            self._memory.note_new(spots[-1].path)
        for spot in spots:
            # Among several checks on one machine it may be another rank's, as NCCL's are.
            if self._memory.came_from_outside(spot.path) and not other_nodes(self._scratch):
                if not self._overlay:
                    self._memory.kept.add(entry_of(spot.path))
                elif not (spot.mode and effect is Effect.CREATE):  # that fails anyway
                    raise _Unredirectable(f"{_VERBS[effect]} {spot.path}, which another program has just made")

    def _require_overlay(self, call: FileCall, spot: Spot, mounted: Overlay) -> None:
        """Lets through what fails without us too, as the mkdir of a folder that exists does."""
        effect = call.kind.effect
        if spot.mode and effect in (Effect.CREATE, Effect.SPECIAL):
            return
        if not spot.mode and not call.creates:
            return
        if effect in (Effect.REMOVE, Effect.RENAME) and spot.path in self._memory.kept:  # it is a mount point
            raise _Unredirectable(f"delete or replace {spot.path}")
        changed = spot.path if spot.mode and effect in (Effect.OPEN, Effect.CHANGE) else os.path.dirname(spot.path)
        if spot.path.startswith(self._scratch + "/") or stat.S_ISFIFO(spot.mode) or stat.S_ISCHR(spot.mode):
            return
        if not os.statvfs(changed).f_flag & os.ST_RDONLY and not mounted.cannot_copy(changed):
            return
        if kernel.forbids_writing(changed):  # the kernel would blame our read-only mount instead
            call.request.answer(0, errno.EACCES)
            raise _Answered
        raise _Unredirectable(f"{_VERBS[effect]} {spot.path}{overlay.beside_a_mount(os.path.dirname(spot.path))}")

    def _open(self, call: FileCall, spot: Spot) -> int:
        actual = self._layer.to_open(spot, call.flags)
        if stat.S_ISFIFO(spot.mode):  # opening one waits for the other end, and the whole job would wait with us
            raise _Unredirectable(f"open the pipe {spot.path}")
        descriptor = os.open(actual, call.flags & ~os.O_PATH, call.value("_") & 0o7777)  # O_PATH cannot be handed over
        try:
            return call.request.hand_over(descriptor, call.flags)
        finally:
            os.close(descriptor)

    def _create(self, call: FileCall, spot: Spot) -> int:
        if stat.S_ISDIR(spot.mode) and spot.actual != spot.path and call.request.program == "mkdir":
            return 0  # `mkdir -p` enters a folder that it has made by descriptor, but one that it has found by name
        return call.repeat(self._layer.to_create(spot))

    def _rename(self, call: FileCall, source: Spot, target: Spot) -> int:
        how = call.value("how") & 0xFFFFFFFF
        if how & ~_NO_REPLACE:
            raise failure(errno.EINVAL, target.path)  # as on a file system that cannot exchange two files
        if how and target.mode:
            raise failure(errno.EEXIST, target.path)
        self._layer.rename(source, target)
        return 0

    def _require_reachable(self, call: FileCall, path: str, spot: Spot) -> None:
        if not spot.diverted:
            return
        if not spot.mode:
            raise failure(errno.ENOENT, spot.path)
        if os.path.realpath(path) == spot.actual:
            return
        if call.kind.name == "chdir" and ptrace_chdir.enter(call.request, spot.actual):
            raise _Answered
        verb = "enter" if call.kind.name == "chdir" else "run"
        raise _Unredirectable(f"{verb} {spot.path} by a path that the job itself had made")

    def _current_folder(self, call: FileCall) -> int | None:
        try:
            actual = os.readlink(f"/proc/{call.request.thread}/cwd")
        except PermissionError:  # it hides its memory
            return None
        known = self._layer.as_the_job_knows(actual)
        if known == actual:
            return None
        text = os.fsencode(known) + b"\0"
        if len(text) > call.value("size"):
            raise failure(errno.ERANGE, known)
        call.request.write(call.value("out"), text)
        return len(text)

    def _list(self, call: FileCall, folder: Spot) -> int | None:
        """Only a folder that is both real and changed needs us: the entries come from two places."""
        if not folder.has_copy or folder.actual != folder.path:
            return None
        thread, descriptor = call.request.thread, call.value("fd") & 0xFFFFFFFF
        listings = self._listings.setdefault((thread, folder.path), {})
        if descriptor not in listings:
            position = Path(f"/proc/{thread}/fdinfo/{descriptor}").read_text().split()[1]
            if position != "0":  # the kernel began this listing, before the folder changed
                return None
            entries = self._layer.entries(folder)
            listings[descriptor] = [_directory_entry(name, entries[name].actual) for name in reversed(entries)]
        remaining, batch = listings[descriptor], bytearray()
        while remaining and len(batch) + len(remaining[-1]) <= call.value("size") & 0xFFFFFFFF:
            batch += remaining.pop()
        if batch:
            call.request.write(call.value("out"), bytes(batch))
        else:
            del listings[descriptor]
        return len(batch)
