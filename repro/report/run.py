"""The result of ``ddp-repro run``, for the terminal and as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from ..catalogue import Bug
from ..outcome import Verdict
from ..parity import first_difference
from ..reproduce import Reproduced, Trial
from ..text import labelled, printable, shortened, some, wrap
from . import summary

_LONGEST_ERROR = 280
_LOG_LINES = 12


def _trial_fields(trial: Trial) -> dict[str, Any]:
    attempt = trial.attempt
    first = attempt.failures[0] if attempt.failures else None
    return {
        "variant": trial.variant.name,
        "verdict": attempt.verdict,
        "bug": trial.bug,
        "error": first
        and {"type": first.type, "text": first.message, "rank": first.rank, "traceback": first.traceback},
        "max_error": attempt.max_error,
        "reason": attempt.reason,
        "why": trial.variant.why,
        "expected": dataclasses.asdict(trial.prediction),
        "surprise": trial.surprise,
        "fixes": trial.fixes,
        "warned": trial.warned,
        "notes": attempt.notes,
        "seconds": attempt.seconds,
    }


def fields(bug: Bug, found: Reproduced, fixed: bool, original: bool) -> dict[str, Any]:
    """The top level describes the first variant, and ``as_expected`` all of them."""
    variants = [_trial_fields(trial) for trial in found.trials]
    return {
        "kind": "run",
        "id": bug.id,
        "fix": fixed,
        "original": original,
        "environment": dataclasses.asdict(found.environment),
        "world_size": found.script.world_size,
        **variants[0],
        "as_expected": found.as_expected,
        "variants": variants,
    }


def _trial(bug: Bug, trial: Trial, warning: str) -> Iterator[Text]:
    attempt, variant = trial.attempt, trial.variant
    heading = f"{variant.name}: {attempt.verdict}"
    if attempt.verdict is Verdict.MATCH:
        heading += f" (worst gradient error {attempt.max_error:.1e})"
    style = "red" if trial.surprise else "green" if attempt.verdict is Verdict.MATCH else "yellow"
    yield Text(heading, f"bold {style}")

    bites = variant.expect is not Verdict.MATCH or variant.warns
    spared = variant.expect is not Verdict.MATCH and attempt.verdict is Verdict.MATCH
    spared = spared and not (trial.fixes or trial.surprise)
    difference = first_difference(attempt.measures)
    reason = shortened(attempt.reason, _LONGEST_ERROR)
    rows = [
        ("SURPRISE", trial.surprise),
        ("seen", reason),
        ("parameters", some(difference.parameters) if difference else ""),
        ("warning", f"... {warning} ..." if trial.warned else ""),
        ("bug", trial.bug if trial.bug and trial.bug != bug.id else ""),
        ("also fixed", ", ".join(fix for fix in trial.fixes if fix != bug.id)),
        ("here", "This stack is not affected." if spared else ""),
        ("unfixed" if trial.fixes and bites else "elsewhere" if spared else "why", variant.why),
    ]
    yield Text(labelled(row for row in rows if row[0] == "seen" or attempt.verdict is not Verdict.UNSUPPORTED))
    if trial.surprise and trial.log:
        yield Text(printable("\n".join(f"  | {line}" for line in trial.log.splitlines()[-_LOG_LINES:])))
    yield Text()


def _next_command(bug: Bug, found: Reproduced, fixed: bool, original: bool) -> tuple[str, str]:
    """What is worth running next, and the command."""
    command = f"ddp-repro run {bug.id}"
    first = found.trials[0].prediction.verdict
    if bug.original and not original and (first is Verdict.UNSUPPORTED or not bug.affects(found.environment)):
        return "To run it on a stack that has the bug:", f"{command}{' --fix' * fixed} --original"
    if fixed:
        return ("To copy the fix:", f"ddp-repro bugs {bug.id} --patch") if found.as_expected else ("", "")
    return ("To prove the fix:", f"{command} --fix{' --original' * original}") if bug.fix else ("", "")


def text(bug: Bug, found: Reproduced, fixed: bool, original: bool) -> Text:
    notes = dict.fromkeys(note for trial in found.trials for note in trial.attempt.notes)
    about = [
        ("stack", f"Python {found.environment.python}, {summary.stack(found.environment)}"),
        ("chosen", bug.original.note if original and bug.original else ""),
        ("ranks", str(found.script.world_size)),
        ("fix", bug.fix.summary if fixed and bug.fix else ""),
        ("script", str(found.script.path)),
        *(("note", note) for note in notes),
    ]
    lines = [Text(wrap(f"{bug.id}: {bug.title}"), "bold"), Text(labelled(about) + "\n")]
    for trial in found.trials:
        lines += _trial(bug, trial, found.script.warning)

    surprises = sum(bool(trial.surprise) for trial in found.trials)
    skipped = sum(trial.attempt.verdict is Verdict.UNSUPPORTED for trial in found.trials)
    if surprises:
        lines.append(Text(f"{summary.count(surprises, 'variant')} not as predicted.", "bold red"))
    elif skipped == len(found.trials):
        lines.append(Text("No variant can run on this stack, so nothing was proved.", "bold yellow"))
    else:
        but = f" {summary.count(skipped, 'variant')} cannot run on this stack." if skipped else ""
        lines.append(Text(f"All as predicted.{but}", "bold green"))
    purpose, command = _next_command(bug, found, fixed, original)
    return Text("\n").join([*lines, *([Text(f"{purpose}\n  {command}")] if command else [])])
