"""Whether a job crashed, hung, or was cut short through no fault of its own, and which rank is to blame.

``launch.blame`` says which rank failed first, ``hangs`` why ranks wait, and ``findings`` puts the result into words.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ... import catalogue, explain
from ...catalogue import Bug
from ...core.outcome import Ending, Failure, Verdict
from ...launch.blame import FailedRank, RankFailureKind, cause_first
from ...launch.supervisor import Stop
from ..evidence import Evidence, derived
from ..finding import Doubt
from ..watched import Rank, WatchedJob
from . import sandbox_causes
from .hangs import diagnose_hang
from .sandbox_causes import Interruption

_NO_HEADWAY = (Stop.STALLED, Stop.TIMED_OUT)
_MOST_RANKS = 3  # named in one sentence, those that the others wait for first


class JobFailureKind(Enum):
    RAISED = auto()
    DIED = auto()
    CUT_SHORT = auto()  # or the time ran out; no fault of the script's
    # In these, the ranks were out of step.
    DEADLOCK = auto()
    PEER_FINISHED = auto()
    ABORTED = auto()
    DISCONNECTED = auto()


@dataclass(frozen=True)
class JobFailure:
    """``first`` is the rank that failed first, if any failed. An ``interruption`` is no fault of the script."""

    how: JobFailureKind
    first: Rank | None = None
    interruption: Interruption | None = None


def failed_rank(rank: Rank) -> FailedRank | None:
    """``None`` if the rank has not failed."""
    error = rank.error
    if error:
        timed_out = any(map(_is_a_hang, catalogue.signed_by(error.text)))
        return FailedRank.by_error(rank.number, error.type, error.text, error.time, timed_out)
    return FailedRank(rank.number, RankFailureKind.VANISHED, rank.died) if rank.died else None


@derived
def bugs_in_output(evidence: Evidence) -> tuple[Bug, ...]:
    return explain.from_text(evidence.job.output).bugs


def last_words(rank: Rank) -> str:
    return rank.fault.partition("\n")[0] or "its process was killed, or exited without finishing"


def _is_a_hang(bug: Bug) -> bool:
    return bug.symptom is Verdict.HANG


def _ended_by_refusal(job: WatchedJob) -> bool:
    """Whether all that went wrong follows from a write that could not be redirected."""
    write = job.refusals.write
    if not write:
        return False
    return not any(rank.died or (rank.error and rank.error.time < write.time) for rank in job.ranks)


def _all_wait(job: WatchedJob) -> bool:
    return job.stop is Stop.STALLED and all(rank.waits_in or rank.finished or rank.status.parked for rank in job.ranks)


def _out_of_time(job: WatchedJob) -> Interruption | None:
    """The job might have gone on, so this is no hang."""
    if job.stop not in _NO_HEADWAY or _all_wait(job):
        return None
    ranks = sorted(job.ranks, key=lambda rank: bool(rank.waits_in or rank.finished or rank.status.parked))
    where = "; ".join(rank.whereabouts for rank in ranks[:_MOST_RANKS])
    text = f"no optimizer step came for {job.timeout:g} s: {where}. If the script needs longer, raise --timeout"
    return Interruption(text, Doubt.ENDED_EARLY)


def _first_of_each_reason(job: WatchedJob) -> dict[RankFailureKind, Rank]:
    """With the likeliest cause first."""
    ranks = {rank.number: rank for rank in job.ranks}
    firsts: dict[RankFailureKind, Rank] = {}
    for failed in cause_first(filter(None, map(failed_rank, job.ranks))):
        if failed.reason is not RankFailureKind.VANISHED or job.status != 0:  # os._exit(0) leaves no word either
            firsts.setdefault(failed.reason, ranks[failed.rank])
    return firsts


def _as_it_looks(evidence: Evidence) -> JobFailure | None:
    job = evidence.job
    if _ended_by_refusal(job):
        return None
    reasons = _first_of_each_reason(job)
    reason, first = next(iter(reasons.items()), (None, None))
    if first and reason is RankFailureKind.ON_ITS_OWN:
        return JobFailure(JobFailureKind.RAISED, first)
    if RankFailureKind.VANISHED not in reasons and any(rank.status.parked for rank in job.ranks):
        return None  # any wait is for a rank that we stopped
    if reason is RankFailureKind.GAVE_UP or _all_wait(job):
        return JobFailure(JobFailureKind.DEADLOCK, first)
    if RankFailureKind.LOST_A_PEER in reasons and any(rank.finished for rank in job.ranks):
        return JobFailure(JobFailureKind.PEER_FINISHED, first)
    if reason is RankFailureKind.VANISHED:
        aborted = any(map(_is_a_hang, bugs_in_output(evidence)))  # by gloo's check of sizes, or NCCL's watchdog
        return JobFailure(JobFailureKind.ABORTED if aborted else JobFailureKind.DIED, first)
    return JobFailure(JobFailureKind.DISCONNECTED, first) if first else None


@derived
def job_failure(evidence: Evidence) -> JobFailure | None:
    job, end = evidence.job, _as_it_looks(evidence)
    if end and end.how is JobFailureKind.RAISED and end.first and end.first.error:
        found = sandbox_causes.behind_error(job, end.first.error, end.first.status.advanced)
    elif end and end.how is JobFailureKind.ABORTED:
        found = None
    else:
        found = sandbox_causes.behind_silence(job) if end or job.status or job.stop in _NO_HEADWAY else None
    if not end and not found:
        found = _out_of_time(job)
    return JobFailure(JobFailureKind.CUT_SHORT, interruption=found) if found else end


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
    end = job_failure(evidence)
    if not end or end.how is JobFailureKind.CUT_SHORT:
        return ()
    blamed = (
        end.first
        if end.first and end.how in (JobFailureKind.RAISED, JobFailureKind.DIED)
        else diagnose_hang(evidence).rank
    )
    found = [_failure(blamed, blamed=True)]
    for rank in evidence.job.ranks:
        if rank is not blamed and not rank.finished:
            found.append(_failure(rank, blamed=False))
    return tuple(found)
