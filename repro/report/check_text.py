"""A check, for the terminal."""

from __future__ import annotations

import os
import shlex

from ..check.finding import Check, Finding
from ..outcome import Verdict
from ..text import labelled, printable, some, wrap
from . import check_json

_MOST_RANKS = 8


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
    return wrap(finding.summary, f"{finding.verdict}: ") + "\n" + labelled([*rows, ("bug", finding.bug or "")])


def _retry(check: Check) -> str:
    assert check.retry
    names = " and ".join(check.fixes)
    if not check.verified:
        return wrap(
            f"with the fix for {names}, the run ends as {check.retry.verdict}: {check.retry.reason}", "not verified: "
        )
    command = printable(shlex.join(["ddp-repro", "fix", *check.fixes, "--", *check.command]))
    return wrap(f"with the fix for {names}, {check.retry.reason}. To train with it:", "verified: ") + f"\n  {command}"


def render(check: Check) -> str:
    judged = check.judgement
    parts = [_finding(finding) for finding in judged.findings]
    if not parts:
        ranks = f" on {judged.world_size} ranks" if judged.verdict is Verdict.MATCH else ""
        parts.append(wrap(judged.reason + ranks, f"{judged.verdict}: "))
    if check.retry:
        parts.append(_retry(check))
    if judged.output:
        parts.append("the job's last output:\n" + "\n".join(f"  | {printable(x)}" for x in judged.output.split("\n")))
    if judged.steps:
        parts.append("not checked:\n" + "\n".join(wrap(line, "  - ") for line in judged.not_checked))
    return "\n\n".join(parts)
