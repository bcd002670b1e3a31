"""Crashes and hangs."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...catalogue import Bug
from ...catalogue.entries.ddp import static_graph_changed
from ...core.outcome import Verdict
from ...launch.blame import RankFailureKind
from ..causes.unused import UNUSED_BUGS, awaited_parameters
from ..evidence import Evidence
from ..finding import Finding
from ..rule import Found, Needs, RuleGroup, rule
from ..watched import Rank
from . import errors
from .ending import JobFailureKind, bugs_in_output, failed_rank, job_failure, last_words
from .hangs import diagnose_hang

_OUT_OF_STEP = {
    JobFailureKind.DEADLOCK: (Verdict.HANG, "the ranks wait for each other"),
    JobFailureKind.PEER_FINISHED: (Verdict.HANG, "a rank waited for one that had already finished"),
    JobFailureKind.ABORTED: (Verdict.CRASH, "rank {first} aborted: the ranks' collectives do not match"),
    JobFailureKind.DISCONNECTED: (Verdict.CRASH, "the ranks lost their connection to each other"),
}


def _same_fault(bug: Bug | None) -> tuple[Bug, ...]:
    """The unsynced step before such an end is the same fault, under either name."""
    return UNUSED_BUGS if bug in UNUSED_BUGS else ()


@rule(RuleGroup.ENDING, Needs.A_RANK)
def rank_raised(evidence: Evidence) -> Iterator[Found]:
    end = job_failure(evidence)
    if not (end and end.how is JobFailureKind.RAISED and end.first and end.first.error):
        return
    rank, error = end.first, end.first.error
    bug = errors.identify(error, evidence, "broadcast_buffers" if rank.status.rebroadcast else "")
    peers = []
    for peer in filter(None, map(failed_rank, evidence.job.ranks)):
        if peer.reason in (RankFailureKind.GAVE_UP, RankFailureKind.LOST_A_PEER):
            peers.append(f"rank {peer.rank} then lost its connection")
    yield Finding(
        bug,
        f"rank {rank.number} failed first: {errors.first_sentence(error)}",
        "raises it",
        rank.place.location,
        step=len(rank.trace.steps) + 1,
        parameters=awaited_parameters(rank) if bug in (*UNUSED_BUGS, static_graph_changed.BUG) else (),
        verdict=Verdict.CRASH,
        ranks=tuple(peers),
        covers=_same_fault(bug),
    )


def _line_of_death(rank: Rank) -> str | None:
    """The last heartbeat may be many lines old, but it names the file to look for in the fault handler's stack."""
    own = (rank.place.location or "").rpartition(":")[0]
    for file, line in re.findall(r'File "(.*)", line (\d+)', rank.fault):
        if file == own:
            return f"{file}:{line}"
    return None


@rule(RuleGroup.ENDING, Needs.A_RANK)
def rank_died(evidence: Evidence) -> Iterator[Found]:
    end = job_failure(evidence)
    if not (end and end.how is JobFailureKind.DIED and end.first):
        return
    rank, location = end.first, _line_of_death(end.first)
    bug = next(iter(bugs_in_output(evidence)), None)
    yield Finding(
        bug,
        f"rank {rank.number} died first: {last_words(rank)}",
        "was running then" if location else "",
        location,
        step=len(rank.trace.steps) + 1,
        verdict=Verdict.CRASH,
        covers=_same_fault(bug),
    )


@rule(RuleGroup.ENDING, Needs.A_RANK)
def ranks_out_of_step(evidence: Evidence) -> Iterator[Found]:
    end = job_failure(evidence)
    if not end or end.how not in _OUT_OF_STEP:
        return
    verdict, summary = _OUT_OF_STEP[end.how]
    cause = diagnose_hang(evidence)
    yield Finding(
        cause.bug,
        summary.format(first=end.first and end.first.number),
        cause.detail,
        cause.rank.place.location,
        step=min(len(trace.steps) for trace in evidence.traces) + 1,
        parameters=awaited_parameters(cause.rank) if cause.bug in UNUSED_BUGS else (),
        verdict=verdict,
        ranks=tuple(rank.whereabouts for rank in evidence.job.ranks),
        covers=_same_fault(cause.bug),
        advice=cause.advice,
    )
