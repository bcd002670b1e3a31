"""A check, for the terminal."""

from __future__ import annotations

import os
import shlex

from .. import catalogue
from ..check.acceptance import Acceptance
from ..check.finding import Check, Finding, Judgement, Verified
from ..core.outcome import Verdict
from ..core.text import labelled, printable, some, wrap
from . import check_json

_MOST_RANKS = 8
_BY_DEFAULT = Acceptance()


def _near(text: str) -> str:
    """Paths under the current folder, as the user would type them."""
    here = os.getcwd().rstrip(os.sep)
    return text.replace(here + os.sep, "") if here else text


def _finding(finding: Finding) -> str:
    rows = [("parameters", some(finding.parameters))]
    rows += [("" if index else "ranks", _near(rank)) for index, rank in enumerate(finding.ranks[:_MOST_RANKS])]
    if len(finding.ranks) > _MOST_RANKS:
        rows.append(("", f"and {len(finding.ranks) - _MOST_RANKS} more"))
    rows += [("cause", _near(check_json.cause(finding))), ("fix", check_json.advice(finding))]
    heading = wrap(finding.summary, "warning: " if finding.warning else f"{finding.verdict}: ")
    return heading + "\n" + labelled([*rows, ("bug", finding.id or "")])


def _retry(check: Check) -> str:
    assert check.retry
    names = catalogue.name_fixes(check.fixes)
    if not check.verified:
        return wrap(
            f"with the fix for {names}, the run ends as {check.retry.verdict}: {check.retry.reason}", "not verified: "
        )
    command = printable(shlex.join(["ddp-repro", "fix", *check.fixes, "--", *check.command]))
    return wrap(f"with the fix for {names}, {check.retry.reason}. To train with it:", "verified: ") + f"\n  {command}"


def _verified(verified: Verified) -> str:
    allowed = "" if verified.bound is None else f", bound {verified.bound:.2g}"
    closeness = "" if verified.error is None else f" (worst error {verified.error:.2g}{allowed})"
    return wrap(verified.what + closeness, "  - ")


def _not_checked(judged: Judgement) -> str:
    ids = {gap.text: f" [{gap.id}]" for gap in judged.gaps}
    lines = [wrap(_near(line) + ids.get(line, ""), "  - ") for line in judged.not_checked]
    return "\n".join(["not checked:", *lines])


def render(check: Check, acceptance: Acceptance = _BY_DEFAULT) -> str:
    judged = check.judgement
    parts = [_finding(finding) for finding in judged.findings]
    if not parts:
        ranks = f" on {judged.world_size} ranks" if judged.verdict is Verdict.MATCH else ""
        parts.append(wrap(judged.reason + ranks, f"{judged.verdict}: "))
    parts += map(_finding, judged.warnings)
    if check.resume and check.resume.checkpoint:
        parts.append(wrap(_near(check_json.checkpoint(check.resume.checkpoint)), "tried: "))
    if check.retry:
        parts.append(_retry(check))
    if judged.output:
        parts.append("the job's last output:\n" + "\n".join(f"  | {printable(x)}" for x in judged.output.split("\n")))
    if judged.verified and not judged.findings:
        parts.append("verified:\n" + "\n".join(map(_verified, judged.verified)))
    if judged.steps or judged.gaps:
        parts.append(_not_checked(judged))
    parts.append(wrap(check_json.passed_or_failed(check_json.document(check, acceptance))))
    return "\n\n".join(filter(None, parts))
