"""Crashes and hangs: which rank is to blame, where each one was, and what the catalogue makes of it."""

from __future__ import annotations

import errno
import re
from collections.abc import Sequence

from .. import catalogue, explain
from ..outcome import PEER_LOST, Ending, Failure, Verdict
from .divergence import unused_parameter_bug
from .evidence import Evidence
from .finding import Finding, Ledger
from .job import Error, Job, Rank, Stop

# What the sandbox answers where it cannot take a write.
_REFUSED = (errno.EROFS, errno.EOVERFLOW, errno.EBUSY, errno.EXDEV)
_UNUSED = ("unused-parameters", "multi-optimizer-unused-parameters")


def _text(error: Error) -> str:
    return " ".join(f"{error.type}: {error.message}".split())


def _waited(rank: Rank) -> bool:
    """Whether its error says only that another rank did not come."""
    text = _text(rank.error) if rank.error else ""
    return bool(PEER_LOST.search(text)) or any(bug.symptom is Verdict.HANG for bug in catalogue.signed_by(text))


def _whereabouts(rank: Rank) -> str:
    done = f"after {len(rank.trace.steps)} steps"
    if rank.finished:
        return f"rank {rank.number} has left the script {done}"
    doing = f"waits in {rank.place.collective}" if rank.place.collective else "is"
    return f"rank {rank.number} {doing} at {rank.place.location or 'a line of a library'}, {done}"


def _failure(rank: Rank, blamed: bool) -> Failure:
    if rank.error:
        return Failure(rank.number, Ending.RAISED, rank.error.type, rank.error.message, rank.place.text)
    if rank.died and blamed:
        said = rank.fault.partition("\n")[0] or "its process was killed, or exited without finishing"
        return Failure(rank.number, Ending.DIED, "Died", said, rank.place.text)
    ending = Ending.STUCK if blamed else Ending.WAITING
    return Failure(rank.number, ending, ending.title(), _whereabouts(rank), rank.place.text)


def _short_of_parameters(rank: Rank) -> tuple[str, ...]:
    """Those that DDP was waiting for when the rank's last backward ended."""
    backwards = rank.trace.of_kind("backward")
    last = backwards[-1].values if backwards else {"wrappers": {}, "own": {}}
    wraps = (event.values for event in rank.trace.of_kind("wrap") if not event.values["find_unused"])
    waiting = (wrap for wrap in wraps if last["wrappers"].get(str(wrap["wrapper"]), {}).get("state") == "sync")
    return tuple(name for wrap in waiting for name in wrap["trainable"] if name not in last["own"])


def _out_of_step(ranks: Sequence[Rank], evidence: Evidence) -> tuple[str, Rank, str]:
    """The bug behind ranks that wait for each other, the rank whose line to change, and what that line does."""
    in_ddp = [rank for rank in ranks if "DDP" in rank.place.collective and not rank.finished]
    evaluating = [rank for rank in in_ddp if not rank.training and "backward" not in rank.place.collective]
    if evaluating and len(evaluating) < len(ranks):
        return "forward-on-one-rank", evaluating[0], "calls the DDP wrapper on some ranks only, and its forward syncs"
    short = [rank for rank in ranks if _short_of_parameters(rank) and "backward" not in rank.place.collective]
    static = any(s["static_graph"] for _, b in evidence.events("backward") for s in b["wrappers"].values())
    if short and in_ddp and not static:
        return unused_parameter_bug(evidence), short[0], "follows a backward that did not reach every parameter"
    training = [rank for rank in in_ddp if "constructor" not in rank.place.collective]
    behind = [rank for rank in ranks if rank not in training]
    if training and behind:
        ahead = max(training, key=lambda rank: rank.backwards)
        fewer = all(r.backwards < ahead.backwards or "backward" not in ahead.place.collective for r in behind)
        if fewer and not any(_alone_in(rank, ranks) for rank in behind):
            return "uneven-inputs", ahead, "trains on a batch that another rank does not have"
    elif len({rank.backwards for rank in ranks}) > 1 and not any(_alone_in(rank, ranks) for rank in ranks):
        ahead = max(ranks, key=lambda rank: rank.backwards)
        return "uneven-inputs", ahead, "is reached after more batches than another rank has"
    waiting = [rank for rank in ranks if rank.place.collective and not rank.finished] or list(ranks)
    odd = next((rank for rank in waiting if _alone_in(rank, ranks)), waiting[0])
    return "collective-mismatch", odd, "waits in a collective that not every rank calls at this point"


def _alone_in(rank: Rank, ranks: Sequence[Rank]) -> bool:
    """Whether it waits in a collective of the script's own that is no farewell, and that the others are not in."""
    waits = rank.place.collective
    own = waits and "DDP" not in waits and "barrier" not in waits and "destroy" not in waits and not rank.finished
    mid_epoch = not any(event.kind == "exhausted" for event in rank.trace.events[-3:])
    return bool(own) and mid_epoch and sum(other.place.location == rank.place.location for other in ranks) < len(ranks)


def _stall(job: Job, evidence: Evidence, verdict: Verdict, summary: str) -> tuple[Finding, Rank]:
    bug, blamed, detail = _out_of_step(job.ranks, evidence)
    step = min(len(rank.trace.steps) for rank in job.ranks) + 1
    names = _short_of_parameters(blamed) if bug in _UNUSED else ()
    where = tuple(map(_whereabouts, job.ranks))
    return Finding(verdict, bug, summary, detail, blamed.place.location, step, names, where), blamed


def _identify(error: Error, evidence: Evidence, seen: str = "") -> str | None:
    bugs = catalogue.candidates(_text(error), error.place.text + seen)
    if bugs and bugs[0].id in _UNUSED and evidence.events("backward"):
        return unused_parameter_bug(evidence)
    return bugs[0].id if bugs else None


def _first_sentence(error: Error) -> str:
    text = _text(error)
    sentence = re.split(r"(?<=[a-z]{2}\.) (?=[A-Z])", text, maxsplit=1)[0]
    return sentence if len(sentence) < 400 else sentence[:400] + "..."


def _crash(job: Job, blamed: Rank, evidence: Evidence) -> Finding:
    assert blamed.error
    bug = _identify(blamed.error, evidence, "broadcast_buffers" if blamed.rebroadcast else "")
    names = _short_of_parameters(blamed) if bug in (*_UNUSED, "static-graph-changed") else ()
    summary = f"rank {blamed.number} failed first: {_first_sentence(blamed.error)}"
    others = tuple(f"rank {r.number} then lost its connection" for r in job.ranks if r.error and _waited(r))
    step = len(blamed.trace.steps) + 1
    return Finding(Verdict.CRASH, bug, summary, "raises it", blamed.place.location, step, names, others)


def _death(job: Job, blamed: Rank, evidence: Evidence) -> tuple[Finding, Rank]:
    said = explain.from_text(job.output)
    if any(bug.symptom is Verdict.HANG for bug in said.bugs):  # gloo's size check and NCCL's watchdog abort
        return _stall(
            job, evidence, Verdict.CRASH, f"rank {blamed.number} aborted: the ranks' collectives do not match"
        )
    summary = f"rank {blamed.number} died first: {_failure(blamed, True).message}"
    step, bug = len(blamed.trace.steps) + 1, said.bugs[0].id if said.bugs else None
    # The last pulse may be many lines old, but it names the file to look for in the fault handler's stack.
    lines = re.findall(r'File "(.*)", line (\d+)', blamed.fault)
    own = (blamed.place.location or "").rpartition(":")[0]
    location = next((f"{file}:{line}" for file, line in lines if file == own), None)
    return Finding(Verdict.CRASH, bug, summary, "was running then" if location else "", location, step), blamed


def _refused(error: Error, job: Job) -> bool:
    return job.sandboxed and (error.errno in _REFUSED or "Read-only file system" in error.message)


def examine(job: Job, evidence: Evidence, ledger: Ledger) -> tuple[Failure, ...]:
    """Puts the job's end first among the findings, if it was bad. The failures start with the rank to blame."""
    raised = sorted((r for r in job.ranks if r.error and not _waited(r)), key=lambda r: r.error.time if r.error else 0)
    waited = [rank for rank in job.ranks if rank.error and _waited(rank)]
    timed_out = [rank for rank in waited if rank.error and not PEER_LOST.search(rank.error.message)]
    died = sorted((rank for rank in job.ranks if rank.died and job.status != 0), key=lambda rank: rank.died or 0)
    stalled = job.stop is Stop.STALLED or (job.stop is Stop.TIMED_OUT and _blocked(job.ranks))
    if raised and raised[0].error and _refused(raised[0].error, job):
        ledger.gaps.append(f"the rest of the run: the sandbox refused a write ({_text(raised[0].error)})")
        return ()
    if raised:
        finding, blamed = _crash(job, raised[0], evidence), raised[0]
    elif any(rank.parked for rank in job.ranks) and not died:
        return ()  # any wait is for a rank that we stopped
    elif timed_out or stalled:
        finding, blamed = _stall(job, evidence, Verdict.HANG, "the ranks wait for each other")
    elif waited and any(rank.finished for rank in job.ranks):
        finding, blamed = _stall(job, evidence, Verdict.HANG, "a rank waited for one that had already finished")
    elif died:
        finding, blamed = _death(job, died[0], evidence)
    elif waited:
        finding, blamed = _stall(job, evidence, Verdict.CRASH, "the ranks lost their connection to each other")
    else:
        return ()
    # The unsynced step before such a crash is the same fault.
    same = {finding.bug, *(_UNUSED if finding.bug in _UNUSED else ())}
    ledger.findings[:] = [finding, *(other for other in ledger.findings if other.bug not in same)]
    rest = (rank for rank in job.ranks if rank is not blamed and not rank.finished)
    return (_failure(blamed, True), *(_failure(rank, False) for rank in rest))


def _blocked(ranks: Sequence[Rank]) -> bool:
    return all(rank.place.collective and "backward" not in rank.place.collective for rank in ranks)


def before_any_rank(error: Error, evidence: Evidence) -> Finding:
    summary = f"the script failed before it had ranks: {_first_sentence(error)}"
    return Finding(Verdict.CRASH, _identify(error, evidence), summary, "raises it", error.place.location)
