"""From a finished job to a verdict."""

from __future__ import annotations

import dataclasses
import re

from ..core.errors import BadInput
from ..core.events.model import StackSeen
from ..core.outcome import Environment, Verdict
from ..launch.supervisor import Stop
from . import rulebook
from .evidence import Evidence, arrange
from .failures import ending, errors, sandbox_causes
from .finding import Doubt, Finding, Gap, Judgement
from .probes.sandbox_hooks import STARTED_OUTSIDE
from .probes.start import CannotWatch
from .uncompiled import uncompiled
from .watched import WatchedJob

_MISSING = re.compile(r"can't open file '(.*)': \[Errno 2\]|: No module named ([\w.]+)$|^\S+: (.*): No such file", re.M)
# Enough of the job's output for a short traceback, and little enough for one screen.
_TAIL_LINES = 15
_TAIL_WIDTH = 300
_NOTHING_CHECKED = ("all of training",)


def _tail(output: str) -> str:
    return "\n".join(line[:_TAIL_WIDTH] for line in output.strip().splitlines()[-_TAIL_LINES:])


def unjudged(reason: str, output: str = "") -> Judgement:
    return Judgement(Verdict.INCONCLUSIVE, reason, not_checked=_NOTHING_CHECKED, output=output)


def _why_no_rank_joined(job: WatchedJob) -> str:
    """The empty string if nothing went wrong."""
    arrived = {arrival.rank for arrival in job.arrivals}
    if arrived and len(arrived) < job.arrivals[0].world and not job.status:
        return (
            f"only {len(arrived)} of the {job.arrivals[0].world} ranks came under check, so none was let start. Run "
            "check on every node, with a master address that they all reach, and no file:// store. If they need "
            "longer, raise --timeout"
        )
    if job.status:
        return f"the command exited with status {job.status} before any rank had joined a process group"
    if job.stop in (Stop.TIMED_OUT, Stop.STALLED):
        return f"no rank joined a process group within {job.timeout:g} s. If the script needs longer, raise --timeout"
    return ""


def _before_any_rank(evidence: Evidence) -> Judgement:
    job = evidence.job
    if job.refusals.write:
        return unjudged(job.refusals.write.explanation)
    for error in job.errors:
        if error.type == CannotWatch.__name__:
            reason = f"{error.message}. That is no fault of the script: update ddp-repro, or check it on another torch"
            return unjudged(reason)
    missing = _MISSING.search(job.output)
    own = [error for error in job.errors if error.place.location]
    interrupted = sandbox_causes.behind_error(job, own[0]) if own else sandbox_causes.behind_silence(job)
    if interrupted:
        return unjudged(interrupted.text, "" if own else _tail(job.output))
    if job.status and missing and not own:
        raise BadInput(f"{next(filter(None, missing.groups()))} does not exist. Check the launch command and folder.")
    if job.status and own:
        summary = f"the script failed before it had ranks: {errors.first_sentence(own[0])}"
        bug = errors.identify(own[0], evidence)
        finding = Finding(bug, summary, "raises it", own[0].place.location, verdict=Verdict.CRASH)
        return Judgement(Verdict.CRASH, summary, findings=(finding,), not_checked=_NOTHING_CHECKED)
    if reason := _why_no_rank_joined(job):
        return unjudged(reason, _tail(job.output))
    return unjudged(
        "the script is not distributed: no process joined a process group of two or more ranks. Start it with its "
        "launcher, as in torchrun --nproc-per-node 2, and without replacing PYTHONPATH"
    )


def _environment(evidence: Evidence) -> Environment | None:
    stacks = evidence.of(StackSeen)
    if not stacks:
        return None
    seen = stacks[-1]
    return Environment(**seen.versions, python=seen.python, backend=seen.backend, device=seen.device, origins=())


def _rule_on_both_runs(evidence: Evidence) -> rulebook.Ruling:
    """The run without ``torch.compile`` shows what the graphs hide, such as the means in a compiled loss."""
    ruling, plain = rulebook.apply(evidence), uncompiled(evidence)
    if plain is None:
        return ruling
    if not plain.steps or ending.failures(plain):
        gap = Gap("what compiled graphs hide: the script does not run without torch.compile", Doubt.COMPILE_UNPROVEN)
        return dataclasses.replace(ruling, gaps=(*ruling.gaps, gap))
    second = rulebook.apply(plain)
    gaps = [gap for gap in ruling.gaps if gap.doubt is not Doubt.LOSS_UNREADABLE]
    gaps += [gap for gap in second.gaps if gap.doubt is not Doubt.GRADIENTS_CHANGED]
    warnings = {warning.bug: warning for warning in (*second.warnings, *ruling.warnings)}
    told = {finding.bug for finding in ruling.findings}
    findings = (*ruling.findings, *(finding for finding in second.findings if finding.bug not in told))
    return dataclasses.replace(
        ruling, findings=findings, gaps=tuple(dict.fromkeys(gaps)), warnings=tuple(warnings.values())
    )


def without_ranks(job: WatchedJob) -> Judgement | None:
    """The verdict on a job that had no ranks to watch."""
    # From another node, the news comes only in what the launcher passes on of a process's output.
    if job.refusals.outside or STARTED_OUTSIDE in job.output:
        return unjudged(STARTED_OUTSIDE)
    return None if job.ranks else _before_any_rank(arrange(job))


def judge(job: WatchedJob) -> Judgement:
    if without := without_ranks(job):
        return without
    evidence = arrange(job)
    return judgement_of(evidence, _rule_on_both_runs(evidence), len(evidence.steps))


def judgement_of(evidence: Evidence, ruling: rulebook.Ruling, steps: int) -> Judgement:
    job = evidence.job
    if ruling.findings:
        verdict, reason = ruling.findings[0].verdict, ruling.findings[0].summary
    elif ruling.gaps:
        verdict, reason = Verdict.INCONCLUSIVE, f"no fault found, but not all could be checked: {ruling.gaps[0].text}"
    else:
        verdict, reason = Verdict.MATCH, f"no fault found in {steps} step{'s' * (steps != 1)}"
    failures = ending.failures(evidence)
    if failures:
        unexplained = bool(ruling.findings) and ruling.findings[0].bug is None and not failures[0].traceback
    else:
        unexplained = bool(job.status) and not job.refusals.write and not ending.job_failure(evidence)
    return Judgement(
        verdict=verdict,
        reason=reason,
        steps=steps,
        world_size=evidence.world,
        findings=ruling.findings,
        warnings=ruling.warnings,
        gaps=ruling.gaps,
        not_checked=(*(gap.text for gap in ruling.gaps), *ruling.limits),
        measures=ruling.measures,
        verified=ruling.verified,
        failures=failures,
        environment=_environment(evidence),
        output=_tail(job.output) if unexplained else "",
    )
