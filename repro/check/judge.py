"""From a finished job to a verdict."""

from __future__ import annotations

import dataclasses
import re

from ..core.errors import BadInput
from ..core.events.model import StackSeen
from ..core.outcome import Environment, Verdict
from ..launch.supervisor import Stop
from . import rulebook
from .derived import collapse, errors
from .derived.uncompiled import uncompiled
from .evidence import Evidence, arrange
from .finding import Doubt, Finding, Gap, Judgement
from .rank.start import CannotWatch
from .watched import WatchedJob

_MISSING = re.compile(r"can't open file '(.*)': \[Errno 2\]|: No module named ([\w.]+)$|^\S+: (.*): No such file", re.M)
# Enough of the job's output for a short traceback, and little enough for one screen.
_TAIL_LINES = 15
_TAIL_WIDTH = 300
_NOTHING_CHECKED = ("all of training",)


def _tail(output: str) -> str:
    return "\n".join(line[:_TAIL_WIDTH] for line in output.strip().splitlines()[-_TAIL_LINES:])


def _without_ranks(evidence: Evidence) -> Judgement:
    job = evidence.job
    if job.refusal:
        return Judgement(Verdict.INCONCLUSIVE, job.refusal.explanation, not_checked=_NOTHING_CHECKED)
    for error in job.errors:
        if error.type == CannotWatch.__name__:
            reason = f"{error.message}. That is no fault of the script: update ddp-repro, or check it on another torch"
            return Judgement(Verdict.INCONCLUSIVE, reason, not_checked=_NOTHING_CHECKED)
    missing = _MISSING.search(job.output)
    own = [error for error in job.errors if error.place.location]
    if job.status and missing and not own:
        raise BadInput(f"{next(filter(None, missing.groups()))} does not exist. Check the launch command and folder.")
    if job.status and own:
        summary = f"the script failed before it had ranks: {errors.first_sentence(own[0])}"
        bug = errors.identify(own[0], evidence)
        finding = Finding(bug, summary, "raises it", own[0].place.location, verdict=Verdict.CRASH)
        return Judgement(Verdict.CRASH, summary, findings=(finding,), not_checked=_NOTHING_CHECKED)
    output = _tail(job.output)
    if job.status:
        reason = f"the command exited with status {job.status} before any rank had joined a process group"
    elif job.stop is Stop.TIMED_OUT:
        reason = f"no rank joined a process group within {job.timeout:g} s. If the script needs longer, raise --timeout"
    else:
        output = ""
        reason = (
            "the script is not distributed: no process joined a process group of two or more ranks. Start it with "
            "its launcher, as in torchrun --nproc-per-node 2, and without replacing PYTHONPATH"
        )
    return Judgement(Verdict.INCONCLUSIVE, reason, not_checked=_NOTHING_CHECKED, output=output)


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
    if not plain.steps or collapse.failures(plain):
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


def judge(job: WatchedJob) -> Judgement:
    evidence = arrange(job)
    if not job.ranks:
        return _without_ranks(evidence)
    ruling, steps = _rule_on_both_runs(evidence), len(evidence.steps)
    if ruling.findings:
        verdict, reason = ruling.findings[0].verdict, ruling.findings[0].summary
    elif ruling.gaps:
        verdict, reason = Verdict.INCONCLUSIVE, f"no fault found, but not all could be checked: {ruling.gaps[0].text}"
    else:
        verdict, reason = Verdict.MATCH, f"no fault found in {steps} step{'s' * (steps != 1)}"
    failures = collapse.failures(evidence)
    if failures:
        unexplained = ruling.findings[0].bug is None and not failures[0].traceback
    else:
        unexplained = bool(job.status) and not job.refusal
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
