"""The ranks of one job on this machine: what they report, and how they are ended."""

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

from ..core.outcome import PEER_LOST
from .deadlocks import DeadlockDetector
from .inside.job import PICKLE_PROTOCOL, STACK_SIGNAL, Raised, RankContext, RankFiles
from .server import ForkServer
from .supervisor import JobStatus, Stop

# After a failure, the other ranks get this long to fail too, so that their tracebacks are kept.
GRACE = 0.25
# A lost connection is only a consequence, so wait longer for its cause.
_GRACE_FOR_A_CAUSE = 2.0
# A rank writes its stack within milliseconds, unless it is still starting or is blocked in the kernel.
_DUMP_SECONDS = 0.4
_NAP_SECONDS = 0.25
_KILL_SECONDS = 30.0  # a killed rank may first have to free a GPU
_TICK_SECONDS = 0.005  # a stack goes to a file, which wakes no poll
_LONGEST_POLL = 60.0  # poll() overflows on a timeout of weeks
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
    collectives: int | None = None  # how many it had begun, where its stack cannot show that it waits in one
    deadlocked: bool = False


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

    def collectives(self) -> int | None:
        counts = self.files.collectives.read_text().split() if self.files.collectives.exists() else []
        return int(counts[-1]) if counts and counts[-1].isdecimal() else None

    def stack(self) -> str:
        return self.files.stack.read_text(errors="replace") if self.files.stack.exists() else ""


class Group:
    """As a context manager, it leaves no process behind. Watching it stops once ``interrupt`` is readable.

    Without a ``watch``, only the timeout ends a deadlock.
    """

    def __init__(self, server: ForkServer, folder: Path, interrupt: int, watch: DeadlockDetector | None) -> None:
        self._watch, self._deadlocked = watch, False
        self.server_died = False
        self._server, self._folder, self._interrupt = server, folder, interrupt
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

    def start(self, contexts: Iterable[RankContext]) -> None:
        for context in contexts:
            rank = _Rank(RankFiles(self._folder, context.rank))
            rank.files.context.write_bytes(pickle.dumps(context, PICKLE_PROTOCOL))
            theirs = []
            for reader in (rank.hear, rank.stdout.add, rank.stderr.add):
                read, write = os.pipe()
                self._readers[read] = reader
                theirs.append(write)
            try:
                self._server.request({"folder": str(self._folder), "rank": context.rank}, theirs)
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

    def listen(self, seconds: float) -> JobStatus:
        ready = self._read(min(seconds, _NAP_SECONDS), [self._interrupt])
        if self._interrupt in ready:
            return JobStatus(Stop.INTERRUPTED)
        if self.server_died or all(rank.ended for rank in self._ranks):
            return JobStatus(Stop.EXITED)
        failed = [rank for rank in self._ranks if rank.failed]
        if failed:
            return JobStatus(Stop.FAILED, _GRACE_FOR_A_CAUSE if all(rank.lost_a_peer for rank in failed) else GRACE)
        started = {rank.pid: rank.files for rank in self._ranks if rank.pid}
        if not self._watch or len(started) < len(self._ranks):
            return JobStatus()
        self._deadlocked = not ready and self._watch.nothing_moved(started)
        return JobStatus(Stop.STALLED, self._watch.seconds) if self._deadlocked else JobStatus()

    def finish(self) -> list[RankReport]:
        """Take the stack of each rank that still runs, and end them all."""
        self._read(0)
        # Taking a stack continues a stopped rank, so how each stands is noted first.
        facts = [(rank.result, rank.exit_code, rank.stopped_by) for rank in self._ranks]
        for stopped in (False, True):  # once continued, a stopped rank would let its peers move on
            running = [rank for rank in self._ranks if not rank.ended and (rank.stopped_by is not None) == stopped]
            self._dump_stacks([] if self.server_died else running)
        self._kill()
        reports = []
        for rank, (result, exit_code, stopped_by) in zip(self._ranks, facts):
            report = RankReport(
                rank.files.rank,
                result,
                exit_code,
                rank.exit_time,
                stopped_by,
                server_died=self.server_died and result is None and exit_code is None,
                stack=rank.stack() if result is None else "",
                stdout=rank.stdout.text(),
                stderr=rank.stderr.text(),
                collectives=rank.collectives(),
                deadlocked=self._deadlocked,
            )
            reports.append(report)
        return reports

    def _read(self, timeout: float, also: Sequence[int] = ()) -> list[int]:
        control = self._server.control.fileno()  # the server never writes here, so readable means gone
        poll = select.poll()  # not select(): a large job's descriptors pass its limit of 1024
        for fd in (*self._readers, *also, *([] if self.server_died or control < 0 else [control])):
            poll.register(fd, select.POLLIN)
        ready = [fd for fd, _ in poll.poll(1000 * min(timeout, _LONGEST_POLL))]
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

    def _wait(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            self._read(_TICK_SECONDS)

    def _dump_stacks(self, ranks: Sequence[_Rank]) -> None:
        for rank in ranks:
            if rank.files.stack.exists():  # before that it has no handler, and the signal would kill it
                rank.send(STACK_SIGNAL)
                rank.send(signal.SIGCONT)
        # A dump ends at the rank's outermost frame, which is the server script's.
        self._wait(lambda: all(rank.ended or rank.stack().endswith("<module>\n") for rank in ranks), _DUMP_SECONDS)

    def _kill(self) -> None:
        def all_gone() -> bool:
            for rank in self._ranks:
                if rank.pid and rank.exit_code is None:
                    with contextlib.suppress(OSError):
                        os.killpg(rank.pid, signal.SIGKILL)
                rank.send(signal.SIGKILL)
            return self.server_died or all(rank.exit_code is not None for rank in self._ranks)

        self._wait(all_gone, _KILL_SECONDS)
        for _ in range(16):  # what is left in the pipes; bounded, as an escaped grandchild may still write
            if not self._readers or not self._read(0):
                break
