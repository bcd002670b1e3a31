"""How a job came to a bad end, and through which rank. ``launch.blame`` says which fell first."""

from __future__ import annotations

import errno
from dataclasses import dataclass
from enum import Enum, auto

from ... import catalogue, explain
from ...catalogue import Bug
from ...core.events.process import Error
from ...core.outcome import Ending, Failure, Verdict
from ...launch.blame import Casualty, Fall, cause_first
from ...launch.supervisor import Stop
from ..evidence import Evidence, derived
from ..watched import Rank, WatchedJob
from .standoff import standoff

# What the overlay answers where it cannot take a write.
_REFUSED = (errno.EROFS, errno.EOVERFLOW, errno.EBUSY, errno.EXDEV)


class Downfall(Enum):
    RAISED = auto()
    DIED = auto()
    SANDBOX_REFUSED = auto()  # no fault of the script's
    # In these, the ranks were out of step.
    DEADLOCK = auto()
    PEER_FINISHED = auto()
    ABORTED = auto()
    DISCONNECTED = auto()


@dataclass(frozen=True)
class Collapse:
    """``first`` is the rank that fell first, if any fell."""

    how: Downfall
    first: Rank | None = None


def casualty(rank: Rank) -> Casualty | None:
    """``None`` if the rank has not fallen."""
    error = rank.error
    if error:
        timed_out = any(map(_is_a_hang, catalogue.signed_by(error.text)))
        return Casualty.by_error(rank.number, error.type, error.text, error.time, timed_out)
    return Casualty(rank.number, Fall.VANISHED, rank.died) if rank.died else None


@derived
def bugs_in_output(evidence: Evidence) -> tuple[Bug, ...]:
    return explain.from_text(evidence.job.output).bugs


def last_words(rank: Rank) -> str:
    return rank.fault.partition("\n")[0] or "its process was killed, or exited without finishing"


def _is_a_hang(bug: Bug) -> bool:
    return bug.symptom is Verdict.HANG


def _ended_by_refusal(job: WatchedJob) -> bool:
    """Whether all that went wrong follows from a write that could not be redirected."""
    if not job.refusal:
        return False
    refused = job.refusal.time
    was_an_error, died = any(error.time == refused for error in job.errors), False
    for rank in job.ranks:
        if rank.error and rank.error.time < refused:
            return False
        was_an_error = was_an_error or (rank.error is not None and rank.error.time == refused)
        died = died or bool(rank.died)
    # If the refusal was an error, the launcher has killed the other ranks for it.
    return was_an_error or not died


def _refused_by_overlay(error: Error | None, job: WatchedJob) -> bool:
    if not error or not job.protection.overlay:
        return False
    return error.errno in _REFUSED or "Read-only file system" in error.message


def _stalled(job: WatchedJob) -> bool:
    """A backward that is merely slow looks like one that waits, so after a timeout it does not count."""
    if job.stop is Stop.TIMED_OUT:
        return all(rank.place.collective and not rank.in_backward for rank in job.ranks)
    return job.stop is Stop.STALLED


def _first_of_each_fall(job: WatchedJob) -> dict[Fall, Rank]:
    """With the likeliest cause first."""
    ranks = {rank.number: rank for rank in job.ranks}
    firsts: dict[Fall, Rank] = {}
    for fallen in cause_first(filter(None, map(casualty, job.ranks))):
        if fallen.fall is not Fall.VANISHED or job.status != 0:  # os._exit(0) leaves no word either
            firsts.setdefault(fallen.fall, ranks[fallen.rank])
    return firsts


@derived
def collapse(evidence: Evidence) -> Collapse | None:
    job = evidence.job
    if _ended_by_refusal(job):
        return None
    falls = _first_of_each_fall(job)
    fall, first = next(iter(falls.items()), (None, None))
    if first and fall is Fall.ON_ITS_OWN:
        return Collapse(Downfall.SANDBOX_REFUSED if _refused_by_overlay(first.error, job) else Downfall.RAISED, first)
    if Fall.VANISHED not in falls and any(rank.status.parked for rank in job.ranks):
        return None  # any wait is for a rank that we stopped
    if fall is Fall.GAVE_UP or _stalled(job):
        return Collapse(Downfall.DEADLOCK, first)
    if Fall.LOST_A_PEER in falls and any(rank.finished for rank in job.ranks):
        return Collapse(Downfall.PEER_FINISHED, first)
    if fall is Fall.VANISHED:
        aborted = any(map(_is_a_hang, bugs_in_output(evidence)))  # by gloo's check of sizes, or NCCL's watchdog
        return Collapse(Downfall.ABORTED if aborted else Downfall.DIED, first)
    return Collapse(Downfall.DISCONNECTED, first) if first else None


def _failure(rank: Rank, blamed: bool) -> Failure:
    if rank.error:
        return Failure(rank.number, Ending.RAISED, rank.error.type, rank.error.message, rank.place.text)
    if rank.died and blamed:
        return Failure(rank.number, Ending.DIED, "Died", last_words(rank), rank.place.text)
    ending = Ending.STUCK if blamed else Ending.WAITING
    return Failure(rank.number, ending, ending.title(), rank.whereabouts, rank.place.text)


@derived
def failures(evidence: Evidence) -> tuple[Failure, ...]:
    """The ranks that did not finish, after the one to blame. Empty unless the script is at fault."""
    end = collapse(evidence)
    if not end or end.how is Downfall.SANDBOX_REFUSED:
        return ()
    blamed = end.first if end.first and end.how in (Downfall.RAISED, Downfall.DIED) else standoff(evidence).rank
    found = [_failure(blamed, blamed=True)]
    for rank in evidence.job.ranks:
        if rank is not blamed and not rank.finished:
            found.append(_failure(rank, blamed=False))
    return tuple(found)
