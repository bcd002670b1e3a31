"""Supervises the ranks of one job on this machine."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import select
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..outcome import PEER_LOST
from .inside.job import PICKLE_PROTOCOL, STACK_SIGNAL, Raised, RankFiles, Seat
from .server import ForkServer

# After a failure, the other ranks get this long to fail too, so that their tracebacks are kept.
GRACE = 0.25
# A lost connection is only a consequence, so wait longer for its cause.
_GRACE_FOR_A_CAUSE = 2.0
_OUTPUT_BYTES = 256 * 1024  # kept from each end of a stream


@dataclass(frozen=True)
class RankReport:
    """The facts about one rank at the moment that its job was ended."""

    rank: int
    result: bytes | Raised | None
    exit_code: int | None
    exit_time: float
    stopped_by: int | None
    server_died: bool
    stack: str
    stdout: str
    stderr: str


class _Output:
    """The start and the end of a stream, so that a flood costs neither memory nor disk."""

    def __init__(self) -> None:
        self._kept = bytearray()
        self._dropped = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        excess = max(0, len(self._kept) - 2 * _OUTPUT_BYTES)
        del self._kept[_OUTPUT_BYTES : _OUTPUT_BYTES + excess]
        self._dropped += excess

    def text(self) -> str:
        gap = f"\n[{self._dropped} bytes of output left out]\n".encode() if self._dropped else b""
        return (self._kept[:_OUTPUT_BYTES] + gap + self._kept[_OUTPUT_BYTES:]).decode(errors="replace")


class _Rank:
    def __init__(self, files: RankFiles) -> None:
        self.files = files
        self.stdout, self.stderr = _Output(), _Output()
        self.pid: int | None = None
        self.result: bytes | Raised | None = None
        self.exit_code: int | None = None
        self.exit_time = 0.0
        self.stopped_by: int | None = None

    def hear(self, data: bytes) -> None:
        for kind, *values in map(json.loads, data.splitlines()):  # short writes to a pipe are never split
            if kind == "started":
                self.pid = values[0]
            elif kind == "reported":
                self.result = pickle.loads(self.files.result.read_bytes())
            elif kind == "stopped":
                self.stopped_by = values[0]
            else:
                self.exit_code, self.exit_time = values[0], time.time()

    @property
    def ended(self) -> bool:
        return self.result is not None or self.exit_code is not None

    @property
    def failed(self) -> bool:
        return not isinstance(self.result, bytes) and (self.ended or self.stopped_by is not None)

    @property
    def lost_a_peer(self) -> bool:
        return isinstance(self.result, Raised) and bool(PEER_LOST.search(self.result.message))

    def send(self, number: int) -> None:
        if self.pid and self.exit_code is None:
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)

    def stack(self) -> str:
        return self.files.stack.read_text(errors="replace") if self.files.stack.exists() else ""


class Group:
    """As a context manager, it leaves no process behind."""

    def __init__(self, server: ForkServer, folder: Path) -> None:
        self.server_died = False
        self._server, self._folder = server, folder
        self._ranks: list[_Rank] = []
        self._readers: dict[int, Callable[[bytes], None]] = {}

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self._kill()
        finally:
            while self._readers:
                os.close(self._readers.popitem()[0])

    def start(self, seats: Iterable[Seat]) -> None:
        for seat in seats:
            rank = _Rank(RankFiles(self._folder, seat.rank))
            rank.files.seat.write_bytes(pickle.dumps(seat, PICKLE_PROTOCOL))
            theirs = []
            for reader in (rank.hear, rank.stdout.add, rank.stderr.add):
                read, write = os.pipe()
                self._readers[read] = reader
                theirs.append(write)
            try:
                self._server.request({"folder": str(self._folder), "rank": seat.rank}, theirs)
            except OSError:
                self.server_died = True
            finally:
                self._ranks.append(rank)
                for fd in theirs:
                    os.close(fd)

    @property
    def started(self) -> bool:
        return any(rank.pid for rank in self._ranks)

    @property
    def succeeded(self) -> bool:
        return all(isinstance(rank.result, bytes) for rank in self._ranks)

    def watch(self, timeout: float, interrupt: int) -> None:
        """Return when all ranks have ended, soon after one fails, at the timeout, or once ``interrupt`` is readable."""
        deadline = time.monotonic() + timeout
        failures: dict[int, float] = {}
        while not self.server_died and not all(rank.ended for rank in self._ranks):
            now = time.monotonic()
            failures = {
                index: failures.get(index, now + (_GRACE_FOR_A_CAUSE if rank.lost_a_peer else GRACE))
                for index, rank in enumerate(self._ranks)
                if rank.failed
            }
            left = min([deadline, *failures.values()]) - now
            if left <= 0 or interrupt in self._read(left, [interrupt]):
                return

    def finish(self) -> list[RankReport]:
        """Take the stack of each rank that still runs, and end them all."""
        self._read(0)
        facts = [(rank.result, rank.exit_code, rank.stopped_by) for rank in self._ranks]
        running = [rank for rank in self._ranks if not rank.ended and not self.server_died]
        # The stopped ranks come last: once continued, they would let their peers move on.
        self._dump_stacks([rank for rank in running if rank.stopped_by is None])
        self._dump_stacks([rank for rank in running if rank.stopped_by is not None])
        self._kill()
        return [
            RankReport(
                rank.files.rank,
                result,
                exit_code,
                rank.exit_time,
                stopped_by,
                self.server_died and result is None and exit_code is None,
                rank.stack() if result is None else "",
                rank.stdout.text(),
                rank.stderr.text(),
            )
            for rank, (result, exit_code, stopped_by) in zip(self._ranks, facts)
        ]

    def _read(self, timeout: float, also: Sequence[int] = ()) -> list[int]:
        control = self._server.control.fileno()  # the server never writes here, so readable means gone
        poll = select.poll()  # not select(): a large job's descriptors pass its limit of 1024
        for fd in (*self._readers, *also, *([] if self.server_died or control < 0 else [control])):
            poll.register(fd, select.POLLIN)
        ready = [fd for fd, _ in poll.poll(1000 * min(timeout, 60))]
        for fd in ready:
            if fd in self._readers:
                data = os.read(fd, 1 << 16)
                if data:
                    self._readers[fd](data)
                else:
                    del self._readers[fd]
                    os.close(fd)
        self.server_died |= control < 0 or control in ready
        return ready

    def _wait(self, done: Callable[[], bool], seconds: float, tick: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            self._read(tick)

    def _dump_stacks(self, ranks: Sequence[_Rank]) -> None:
        for rank in ranks:
            if rank.files.stack.exists():  # before that it has no handler, and the signal would kill it
                rank.send(STACK_SIGNAL)
                rank.send(signal.SIGCONT)
        # A dump ends at the rank's outermost frame, which is the server script's.
        self._wait(lambda: all(rank.ended or rank.stack().endswith("<module>\n") for rank in ranks), 0.4, 0.005)

    def _kill(self) -> None:
        def all_gone() -> bool:
            for rank in self._ranks:
                if rank.pid and rank.exit_code is None:
                    with contextlib.suppress(OSError):
                        os.killpg(rank.pid, signal.SIGKILL)
                rank.send(signal.SIGKILL)
            return self.server_died or all(rank.exit_code is not None for rank in self._ranks)

        self._wait(all_gone, 30, 1)
        for _ in range(16):  # what is left in the pipes; bounded, as an escaped grandchild may still write
            if not self._readers or not self._read(0):
                break
