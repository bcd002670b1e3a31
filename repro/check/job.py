"""Runs the user's launch command until its ranks have taken enough steps, failed or stopped moving."""

from __future__ import annotations

import contextlib
import fcntl
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

import psutil

from ..launch.processes import alive
from ..launch.stacks import waits_in
from ..trace import Trace, read_trace
from . import injection
from .inside import start
from .inside.journal import LOCK

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5.0  # for the peers of a failed rank to show where they were
_DEADLOCK_SECONDS = 8.0
_IDLE_SHARE = 0.06  # of one core; a waiting gloo rank and its pulse use about a third of that
_OUTPUT_BYTES = 1 << 20


@dataclass(frozen=True)
class Place:
    """A stack, outermost first, as (file, line, function), and the user's own line in it."""

    frames: tuple[tuple[str, int, str], ...] = ()
    location: str | None = None

    @property
    def collective(self) -> str:
        """What the stack waits in, or the empty string."""
        return waits_in([(file, function) for file, _, function in self.frames])

    @property
    def text(self) -> str:
        return "".join(f'  File "{file}", line {line}, in {function}\n' for file, line, function in self.frames)


@dataclass(frozen=True)
class Error:
    type: str
    message: str
    place: Place
    time: float
    errno: int | None = None


@dataclass(frozen=True)
class Rank:
    """A rank as the job left it. ``died`` is when its process vanished without a word.

    ``rebroadcast`` says that DDP overwrote the buffers between its last two forwards, before any backward.
    """

    number: int
    world: int
    trace: Trace
    place: Place
    backwards: int
    training: bool
    rebroadcast: bool
    parked: str
    finished: bool
    error: Error | None
    died: float | None
    fault: str


class Stop(Enum):
    EXITED = auto()
    ENOUGH = auto()
    FAILED = auto()
    STALLED = auto()
    TIMED_OUT = auto()


@dataclass(frozen=True)
class Job:
    """``errors`` and ``parked`` are those of processes that never became ranks."""

    ranks: tuple[Rank, ...]
    stop: Stop
    status: int | None
    output: str
    sandboxed: bool
    errors: tuple[Error, ...]
    parked: tuple[str, ...]


def _place(record: dict[str, Any]) -> Place:
    return Place(tuple(map(tuple, record.get("frames", ()))), record.get("location"))


def _error(record: dict[str, Any]) -> Error:
    return Error(record["type"], record["message"], _place(record), record["raised"], record["errno"])


class _Supervision:
    def __init__(self, launcher: subprocess.Popen[bytes], folder: Path, timeout: float) -> None:
        self._launcher, self._folder, self._timeout = launcher, folder, timeout
        self._processes = {launcher.pid: psutil.Process(launcher.pid)}
        self._pulses: dict[int, dict[str, Any]] = {}
        self._ends: dict[int, dict[str, Any]] = {}
        self._gone: dict[int, float] = {}
        self._since: dict[str, tuple[object, float]] = {}
        self._cpu: list[tuple[float, float]] = []

    def _lasted(self, name: str, value: object) -> float:
        """For how many seconds this has had this value."""
        if name not in self._since or self._since[name][0] != value:
            self._since[name] = (value, time.monotonic())
        return time.monotonic() - self._since[name][1]

    def _find_processes(self) -> None:
        """torchrun gives each rank a session of its own, so no one signal reaches the whole job."""
        living = [process for process in self._processes.values() if alive(process)]
        for process in living:
            with contextlib.suppress(psutil.Error):
                if process.ppid() not in self._processes:
                    for child in process.children(recursive=True):
                        self._processes.setdefault(child.pid, child)
        for pid in self._pulses.keys() - self._processes.keys():
            with contextlib.suppress(psutil.Error):
                # A rank in another PID namespace gives a number that is someone else's here.
                if psutil.Process(pid).environ().get(start.FOLDER) == str(self._folder):
                    self._processes[pid] = psutil.Process(pid)

    def _look(self) -> None:
        self._find_processes()
        for pid in self._pulses:
            if not (pid in self._processes and alive(self._processes[pid])):
                self._gone.setdefault(pid, time.time())
        for suffix, records in (("pulse", self._pulses), ("end", self._ends)):
            for path in self._folder.glob(f"*.{suffix}"):
                records[int(path.stem)] = json.loads(path.read_text(encoding="utf-8"))

    def _idle_for(self) -> float:
        """How long the whole job has used next to no processor time."""
        used = 0.0
        for process in self._processes.values():
            with contextlib.suppress(psutil.Error):
                used += sum(process.cpu_times()[:2])
        now = time.monotonic()
        self._cpu = [sample for sample in self._cpu if now - sample[0] < 3] + [(now, used)]
        busy = used - self._cpu[0][1] > _IDLE_SHARE * 3 * max(len(self._pulses), 1)
        return self._lasted("idle", now if busy else None)

    def _decide(self) -> Stop | None:
        ranks = {pid: pulse for pid, pulse in self._pulses.items() if "rank" in pulse}
        over = {pid for pid in ranks if pid in self._gone or self._ends.get(pid, {}).get("final")}
        failed = any("type" in self._ends.get(pid, {"type": "died"}) for pid in over)
        running = [pulse for pid, pulse in ranks.items() if pid not in over]
        moving = [pulse for pulse in running if not pulse.get("parked")]
        status = self._launcher.poll()
        # A launch script may leave its ranks running in the background.
        if status is not None and (not running or (status and self._lasted("exited", True) > _GRACE_SECONDS)):
            return Stop.EXITED
        if failed:
            return Stop.FAILED if self._lasted("failed", True) > _GRACE_SECONDS else None
        if not moving and any(pulse.get("parked") for pulse in self._pulses.values()):
            return Stop.ENOUGH
        waiting = [pulse for pulse in moving if _place(pulse).collective]
        still = self._lasted("progress", [(pulse["progress"], pulse["frames"][-1:]) for pulse in waiting])
        still = min(still, self._lasted("counts", [pulse["progress"] for pulse in running]))
        idle = min(still, self._idle_for())
        deadlock = waiting and len(waiting) == len(moving) and idle > _DEADLOCK_SECONDS
        # A rank may wait for one that sleeps. And NCCL waits by spinning, at whichever line next needs the GPU.
        spinning = moving and all(pulse.get("device") == "cuda" and pulse.get("backwards") for pulse in moving)
        frozen = self._lasted("stacks", [(pulse["progress"], pulse["frames"]) for pulse in moving])
        if deadlock or (waiting and idle > self._timeout / 10) or (spinning and frozen > self._timeout / 5):
            return Stop.STALLED
        if self._lasted("steps", sum(pulse.get("steps", 0) for pulse in ranks.values())) > self._timeout:
            return Stop.TIMED_OUT
        return None

    def wait(self) -> Stop:
        while True:
            self._look()
            stop = self._decide()
            if stop:
                self._look()
                return stop
            time.sleep(_POLL_SECONDS)

    def kill(self) -> None:
        """SIGKILL, after SIGSTOP for all: no handler saves a checkpoint, and no launcher starts a rank again."""
        for _ in range(2):
            self._find_processes()
            for process in self._processes.values():
                with contextlib.suppress(psutil.Error):
                    process.suspend()
        for process in self._processes.values():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._launcher.wait()
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(map(alive, self._processes.values())) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _rank(self, pid: int) -> Rank:
        pulse, end, fault = self._pulses[pid], self._ends.get(pid, {}), self._folder / f"{pid}.fault"
        latest = max(pulse, end, key=lambda record: record.get("progress", -1))
        # An error that was not final counts only if the rank got no further.
        raised = "type" in end and (end["final"] or end["progress"] >= pulse["progress"])
        finished = bool(end.get("final")) and not raised
        return Rank(
            number=pulse["rank"],
            world=pulse["world"],
            trace=read_trace(self._folder, str(pid)),
            place=_place(end if raised else pulse),
            backwards=latest.get("backwards", 0),
            training=latest.get("training", True),
            rebroadcast=latest.get("rebroadcast", False),
            parked=pulse.get("parked", ""),
            finished=finished,
            error=_error(end) if raised else None,
            died=None if raised or finished else self._gone.get(pid),
            fault=fault.read_text(errors="replace") if fault.exists() else "",
        )

    def result(self, stop: Stop, status: int | None, output: str) -> Job:
        joined = sorted((p for p in self._pulses if "rank" in self._pulses[p]), key=lambda p: self._pulses[p]["joined"])
        ranks: dict[int, Rank] = {}
        for rank in map(self._rank, joined):
            # A script may start ranks more than once: to validate, to fit and then to test.
            earlier = ranks.get(rank.number)
            if not earlier or (earlier.finished and not earlier.trace.steps):
                ranks[rank.number] = rank
        errors = (_error(end) for pid, end in self._ends.items() if pid not in joined and "type" in end)
        return Job(
            ranks=tuple(ranks[number] for number in sorted(ranks)),
            stop=stop,
            status=status,
            output=output,
            sandboxed=(self._folder / "entered").exists(),
            errors=tuple(sorted(errors, key=lambda error: error.time)),
            parked=tuple(pulse["parked"] for pulse in self._pulses.values() if pulse.get("parked")),
        )


def run(command: Sequence[str], folder: Path, steps: int, timeout: float, fixes: Sequence[str] = ()) -> Job:
    """The traces of the result read from ``folder``, so it must outlive them."""
    variables = {start.FOLDER: str(folder), start.STEPS: str(steps), "PYTHONDONTWRITEBYTECODE": "1"}
    # Compiled graphs hide the calls that we watch, and compiling would take longer than the steps.
    variables |= {"TORCHDYNAMO_DISABLE": "1", "TORCH_COMPILE_DISABLE": "1"}
    sandbox = [sys.executable, "-I", str(Path(__file__).with_name("sandbox.py")), str(folder)]
    with open(folder / LOCK, "wb") as lock, open(folder / "output", "ab+") as output:
        fcntl.flock(lock, fcntl.LOCK_EX)  # ranks end themselves once they can take it, even if we are killed
        launcher = subprocess.Popen(
            [*sandbox, *command],
            env=injection.environment(fixes, variables),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        supervision = _Supervision(launcher, folder, timeout)
        try:
            stop, status = supervision.wait(), launcher.poll()
        finally:
            supervision.kill()
        output.seek(max(0, output.seek(0, 2) - _OUTPUT_BYTES))
        return supervision.result(stop, status, output.read().decode(errors="replace"))
