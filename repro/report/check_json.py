"""A check as the fields of its JSON file."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from .. import catalogue
from ..check.acceptance import FAULT_STATUS, Acceptance
from ..check.finding import Check, Finding, Tried

UNKNOWN_ADVICE = "This is no bug that the catalogue knows. Start from the error and its line; the other ranks follow."


def cause(finding: Finding) -> str:
    """What the user's line does. A crash's line only raises, so the catalogue speaks for it."""
    seen = f"{finding.location or 'The script'} {finding.detail}." if finding.detail else ""
    return f"{seen} {finding.bug.cause if finding.bug else ''}".strip()


def advice(finding: Finding) -> str:
    return finding.advice or (finding.bug.advice if finding.bug else UNKNOWN_ADVICE)


def checkpoint(tried: Tried) -> str:
    within = f" and {tried.micro_batches} micro-batches of the next" if tried.micro_batches else ""
    saved = f" at {tried.saved_at}" if tried.saved_at else ""
    return f"checkpoint {tried.number}, {tried.path}, saved{saved} after optimizer step {tried.step}{within}"


def passed_or_failed(fields: Mapping[str, Any]) -> str:
    """Why the exit status is what it is, where ``--strict`` or ``--allow`` had a part in it. Otherwise empty.

    It reads the fields of the JSON file, so that a saved check is explained as the terminal explained it.
    """
    status, allowed = fields.get("exit_status"), fields.get("allowed", [])

    def not_allowed(kind: str, key: str) -> str:
        names = [found[key] or "a fault of an unknown kind" for found in fields.get(kind, [])]
        return ", ".join(name for name in dict.fromkeys(names) if name not in allowed)

    findings = not_allowed("findings", "bug")
    if status == FAULT_STATUS and not findings:
        reason = f"--strict counts a warning as a fault ({not_allowed('warnings', 'bug')})"
    elif not allowed:
        return ""
    elif status:
        reason = f"--allow accepts {', '.join(allowed)}, but not {findings or not_allowed('gaps', 'id')}"
    else:
        reason = f"--allow accepts {', '.join(allowed)}"
    return f"{'failed' if status else 'passed'} with exit status {status}: {reason}"


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "bug": finding.id,
        "verdict": str(finding.verdict),
        "summary": finding.summary,
        "step": finding.step,
        "parameters": list(finding.parameters),
        "location": finding.location,
        "cause": cause(finding),
        "advice": advice(finding),
        "ranks": list(finding.ranks),
    }


def document(check: Check, acceptance: Acceptance) -> dict[str, Any]:
    judged, retry = check.judgement, check.retry
    return {
        "kind": "check-resume" if check.resume else "check",
        "command": list(check.command),
        **(dataclasses.asdict(check.resume) if check.resume else {}),
        "verdict": str(judged.verdict),
        "reason": judged.reason,
        "steps": judged.steps,
        "world_size": judged.world_size,
        "environment": judged.environment and dataclasses.asdict(judged.environment),
        "findings": [_finding(finding) for finding in judged.findings],
        "warnings": [_finding(warning) for warning in judged.warnings],
        "gaps": [{"id": gap.id, "text": gap.text} for gap in judged.gaps],
        "allowed": acceptance.accepted(judged),
        "exit_status": acceptance.exit_status(judged),
        "verified": [dataclasses.asdict(verified) for verified in judged.verified],
        "not_checked": list(judged.not_checked),
        "verified_fix": " ".join(check.fixes) if check.verified else None,
        "workarounds": catalogue.workarounds(check.fixes),
        "fixed": retry and {"fixes": list(check.fixes), "verdict": str(retry.verdict), "reason": retry.reason},
        "measures": [dataclasses.asdict(measure) for measure in judged.measures],
        "failures": [dataclasses.asdict(failure) for failure in judged.failures],
        "output": judged.output,
    }
