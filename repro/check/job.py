"""Runs the user's launch command until its ranks have taken enough steps, failed or stopped moving."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from ..core.events.nodes import LastLook, NodeState
from ..core.events.process import End, Heartbeat
from ..core.trace import read_event
from ..launch import disk
from ..launch.supervisor import JobStatus, ProcessTree, Stop, supervise
from . import injection, records
from .nodes import Nodes
from .probes import start
from .progress import StepReporter
from .sandbox import levels, offline, refusals, sockets
from .sandbox.access import Access
from .sandbox.launcher import SandboxedCommand
from .sandbox.scratch import Scratch
from .stalls import StallDetector, spins
from .watched import WatchedJob

_POLL_SECONDS = 0.1  # more often than the ranks' heartbeat
_AHEAD_SECONDS = 60.0  # for ranks to reach their next epoch, past a short evaluation and a checkpoint
_GRACE_SECONDS = 5.0  # for the peers of a failed rank to show where they were
_LAST_STEP_SECONDS = 2.0  # after a refused write, for the other ranks to finish the step that they are in
_OUTPUT_BYTES = 1 << 20  # from the end: room for every rank's traceback

# Asked at every look at the job. It may end the watching before the ranks have parked.
HasEnough = Callable[[NodeState, SandboxedCommand], bool]


def _job_status(states: Sequence[NodeState], stalls: StallDetector) -> JobStatus:
    """Of the whole job. A rank may wait for one that is busy on another node, so no node can tell a hang alone."""
    running: list[Heartbeat] = []
    for state in states:
        running += state.running
    steps = sum(state.steps for state in states)
    if any(state.refused for state in states):
        return JobStatus(Stop.REFUSED, _LAST_STEP_SECONDS, steps)
    # A launch script may leave its ranks running in the background.
    if all(state.status is not None for state in states) and not running:
        return JobStatus(Stop.EXITED)
    if any(state.failed for state in states):
        return JobStatus(Stop.FAILED, _GRACE_SECONDS, steps)
    # A script that is not distributed has no rank, and parks too.
    if any(state.parked for state in states) and all(heartbeat.status.parked for heartbeat in running):
        statuses = [heartbeat.status for heartbeat in running]
        if statuses and all(each.experimenting and time.time() - each.advanced < _AHEAD_SECONDS for each in statuses):
            return JobStatus(progress=sum(each.progress for each in statuses))
        if any(each.experimenting for each in statuses):  # it may be a moment behind the others
            return JobStatus(Stop.ENOUGH, _GRACE_SECONDS)
        looking_ahead = statuses and all(each.ahead for each in statuses)  # none can go on without the others
        return JobStatus(Stop.ENOUGH, _AHEAD_SECONDS if looking_ahead else 0.0)
    if any(state.status for state in states):
        return JobStatus(Stop.EXITED, _GRACE_SECONDS, steps)
    used, processes = sum(state.processor_seconds for state in states), sum(state.processes for state in states)
    missing = len({rank for state in states for rank in state.ranks}) < states[0].world
    cut_off = any(state.cut_off for state in states)
    if stalls.stalled(running, used, processes, missing, cut_off):
        return JobStatus(Stop.STALLED)
    return JobStatus(progress=steps)


class _RunningJob:
    """The job's processes on this node, and the latest that each has written, by process id."""

    def __init__(
        self, launcher: SandboxedCommand, folder: Path, timeout: float, reporter: StepReporter, has_enough: HasEnough
    ) -> None:
        self._has_enough = has_enough
        self._reporter, self._started = reporter, time.monotonic()
        self._launcher, self._folder = launcher, folder
        self._tree = ProcessTree(launcher.pid)
        self.stalls = StallDetector(timeout)
        self._heartbeats: dict[int, Heartbeat] = {}
        self._ends: dict[int, End] = {}
        self._gone: dict[int, float] = {}
        self.nodes = Nodes(folder)

    def listen(self, seconds: float) -> JobStatus:
        time.sleep(min(seconds, _POLL_SECONDS))
        self.look()
        own = self._state()
        self._reporter.update(own, time.monotonic() - self._started)
        states = self.nodes.compare_notes(own)
        if self.nodes.is_guest:  # the head keeps the time too
            return JobStatus(self.nodes.stop, progress=time.monotonic())
        if self._has_enough(own, self._launcher):
            return JobStatus(Stop.ENOUGH)
        return _job_status(states, self.stalls)

    def _state(self) -> NodeState:
        members = records.members(self._heartbeats)
        running, failed, steps = [], False, 0
        for pid in members:
            heartbeat, end = self._heartbeats[pid], self._ends.get(pid)
            steps += heartbeat.status.steps
            if pid in self._gone or (end and end.final):
                failed = failed or not end or end.error is not None
            else:
                running.append(heartbeat)
        arrived = [*records.arrivals(self._heartbeats), *members.values()]
        refused = refusals.read(self._folder)
        self._reporter.refused(refused.connections)
        advanced = max((heartbeat.status.advanced for heartbeat in self._heartbeats.values()), default=0.0)
        return NodeState(
            ranks=tuple({member.rank for member in arrived}),
            world=max((member.world for member in arrived), default=0),
            running=tuple(running),
            steps=steps,
            failed=failed,
            parked=any(heartbeat.status.parked for heartbeat in self._heartbeats.values()),
            refused=bool(refused.write or refused.outside),
            status=self._launcher.poll(),
            processor_seconds=self._processor_seconds(),
            processes=len(self._heartbeats),
            cut_off=any(connection.time > advanced for connection in refused.connections),
            listeners=sockets.open_to_other_nodes() if self.nodes.has_company else frozenset(),
        )

    def _processor_seconds(self) -> float:
        used = self._tree.processor_seconds()
        for pid, heartbeat in self._heartbeats.items():
            with contextlib.suppress(psutil.Error):
                if spins(heartbeat) and self._tree.runs(pid):
                    used -= sum(psutil.Process(pid).cpu_times()[:2])
        return used

    def last_look(self) -> LastLook:
        self.look()
        status, refused = self._launcher.poll(), refusals.read(self._folder)
        with open(self._folder / "output", "rb") as file:
            file.seek(max(0, file.seek(0, 2) - _OUTPUT_BYTES))
            text = file.read().decode(errors="replace")
        return LastLook(self._heartbeats, self._ends, self._gone, status, text, refused)

    def look(self) -> None:
        self._find_processes()
        for pid in self._heartbeats:
            if not self._tree.runs(pid):
                self._gone.setdefault(pid, time.time())
        for path in self._folder.glob("*.heartbeat"):
            self._heartbeats[int(path.stem)] = read_event(path, Heartbeat)
        for path in self._folder.glob("*.end"):
            self._note_end(int(path.stem), read_event(path, End))

    def _note_end(self, pid: int, end: End) -> None:
        self._ends[pid] = end
        # The last heartbeat of a short-lived rank may have been taken before it joined, and written after.
        heartbeat = self._heartbeats.get(pid)
        if heartbeat and end.status.membership and not heartbeat.status.membership:
            self._heartbeats[pid] = dataclasses.replace(heartbeat, status=end.status)

    def kill(self) -> None:
        self._find_processes()
        self._launcher.close()
        self._tree.kill()  # those that a service started, or that outlived the supervisor

    def _find_processes(self) -> None:
        self._tree.refresh()
        for pid in self._heartbeats:
            with contextlib.suppress(psutil.Error):
                # A rank in another PID namespace gives a number that is someone else's here.
                if pid not in self._tree and psutil.Process(pid).environ().get(start.FOLDER) == str(self._folder):
                    self._tree.add(psutil.Process(pid))


def run(
    command: Sequence[str],
    scratch: Scratch,
    steps: int,
    timeout: float,
    fixes: Sequence[str],
    access: Access,
    say: Callable[[str], None] = lambda progress: None,
    extra: Mapping[str, str] | None = None,
    has_enough: HasEnough = lambda node, sandbox: False,
) -> WatchedJob:
    """The traces of the result read from ``scratch``, so it must outlive them."""
    folder = scratch.folder
    variables = {start.FOLDER: str(folder), start.STEPS: str(steps), "PYTHONDONTWRITEBYTECODE": "1"}
    variables |= extra or {}
    levels.require_a_known_setting(access)
    environment = injection.environment(fixes, variables)
    switched = offline.switch(environment, access, folder)
    with open(folder / "output", "ab+") as output:
        launcher = SandboxedCommand(command, scratch, access, environment, output)
        job = _RunningJob(launcher, folder, timeout, StepReporter(say, steps), has_enough)
        with contextlib.closing(job.nodes):
            try:
                stop = supervise(job, timeout)
                if stop is Stop.TIMED_OUT and job.stalls.stuck:
                    stop = Stop.STALLED
                job.nodes.share_last_looks(stop, job.last_look())
            finally:
                job.kill()
            disk.require_room(folder)  # or a rank may have died of it, or its records may have holes
            watched = records.watched_job(job.nodes.share_records(), stop, timeout)
            return dataclasses.replace(watched, overlay=launcher.overlay, offline=switched)
