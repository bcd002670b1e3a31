"""From what the processes on a job's nodes have written to the job that is judged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..core.events.nodes import LastLook
from ..core.events.process import Error, Heartbeat, Membership
from ..core.events.sandbox import Refusals
from ..core.trace import read_trace
from ..launch.supervisor import Stop
from .watched import Rank, WatchedJob


def members(heartbeats: Mapping[int, Heartbeat]) -> dict[int, Membership]:
    """The processes that have become ranks."""
    return {pid: heartbeat.status.membership for pid, heartbeat in heartbeats.items() if heartbeat.status.membership}


def arrivals(heartbeats: Mapping[int, Heartbeat]) -> list[Membership]:
    """The ranks that have come as far as to wait for all the others."""
    return [heartbeat.status.arrival for heartbeat in heartbeats.values() if heartbeat.status.arrival]


def _rank(look: LastLook, folder: Path, pid: int, membership: Membership) -> Rank:
    heartbeat, end, fault = look.heartbeats[pid], look.ends.get(pid), folder / f"{pid}.fault"
    status, error, finished = heartbeat.status, None, False
    if end:
        # An error that was not final counts only if the rank got no further.
        error = end.error if end.final or end.status.progress >= status.progress else None
        finished = end.final and not error
        status = end.status if end.status.progress > status.progress else status
    return Rank(
        number=membership.rank,
        world=membership.world,
        trace=read_trace(folder, str(pid)),
        place=error.place if error else heartbeat.place,
        status=status,
        finished=finished,
        error=error,
        died=None if error or finished else look.gone.get(pid),
        fault=fault.read_text(errors="replace") if fault.exists() else "",
    )


def _ranks(look: LastLook, folder: Path) -> dict[int, Rank]:
    ranks: dict[int, Rank] = {}
    for pid, membership in sorted(members(look.heartbeats).items(), key=lambda pair: pair[1].joined):
        # A script may start ranks more than once: to validate, to fit and then to test.
        earlier = ranks.get(membership.rank)
        if not earlier or (earlier.finished and not earlier.trace.steps):
            ranks[membership.rank] = _rank(look, folder, pid, membership)
    return ranks


def _errors_outside_ranks(look: LastLook) -> list[Error]:
    ranks = members(look.heartbeats)
    return [end.error for pid, end in look.ends.items() if end.error and pid not in ranks]


def _status(looks: Sequence[LastLook]) -> int | None:
    statuses = [look.status for look in looks]
    return next(filter(None, statuses), None if None in statuses else 0)


def _refusals(looks: Sequence[LastLook]) -> Refusals:
    writes = [look.refusals.write for look in looks if look.refusals.write]
    connections = [connection for look in looks for connection in look.refusals.connections]
    return Refusals(
        write=min(writes, key=lambda write: write.time, default=None),
        connections=tuple(sorted(connections, key=lambda connection: connection.time)),
        outside=any(look.refusals.outside for look in looks),
    )


def watched_job(nodes: Sequence[tuple[LastLook, Path]], stop: Stop, timeout: float) -> WatchedJob:
    ranks: dict[int, Rank] = {}
    looks, errors, arrived = [], [], []
    for look, folder in nodes:
        looks.append(look)
        ranks |= _ranks(look, folder)
        errors += _errors_outside_ranks(look)
        arrived += arrivals(look.heartbeats)
    return WatchedJob(
        ranks=tuple(ranks[number] for number in sorted(ranks)),
        stop=stop,
        timeout=timeout,
        status=_status(looks),
        output="".join(look.output for look in looks),
        refusals=_refusals(looks),
        errors=tuple(sorted(errors, key=lambda error: error.time)),
        arrivals=tuple(arrived),
        sandboxes=len(nodes),
    )
