"""The result of ``ddp-repro run``, for the terminal and as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from .. import catalogue
from ..catalogue import Bug
from ..core.outcome import Verdict
from ..core.parity import first_difference
from ..core.text import labelled, printable, shortened, some, wrap
from ..matrix.reproduce import Reproduced, VariantOutcome
from . import summary
from .bugs import export_command

_LONGEST_ERROR = 280  # four lines beside the label; DDP's errors go on with paragraphs of advice
_LOG_LINES = 12  # an error and its last few frames


def _outcome_fields(outcome: VariantOutcome) -> dict[str, Any]:
    attempt = outcome.attempt
    first = attempt.failures[0] if attempt.failures else None
    return {
        "variant": outcome.variant.name,
        "verdict": attempt.verdict,
        "bug": outcome.bug,
        "error": first
        and {"type": first.type, "text": first.message, "rank": first.rank, "traceback": first.traceback},
        "max_error": attempt.max_error,
        "reason": attempt.reason,
        "why": outcome.variant.why,
        "expected": dataclasses.asdict(outcome.prediction),
        "surprise": outcome.surprise,
        "fixes": outcome.fixes,
        "warned": outcome.warned,
        "notes": attempt.notes,
        "seconds": attempt.seconds,
    }


def fields(bug: Bug, found: Reproduced, fixed: bool, original: bool) -> dict[str, Any]:
    """The top level describes the first variant, and ``as_expected`` all of them."""
    variants = list(map(_outcome_fields, found.outcomes))
    return {
        "kind": "run",
        "id": bug.id,
        "fix": fixed,
        "workarounds": catalogue.workarounds([bug.id]),
        "original": original,
        "environment": dataclasses.asdict(found.environment),
        "world_size": found.script.world_size,
        **variants[0],
        "as_expected": found.as_expected,
        "variants": variants,
    }


def _outcome(bug: Bug, outcome: VariantOutcome, warning: str, gone: bool) -> Iterator[Text]:
    attempt, variant = outcome.attempt, outcome.variant
    heading = f"{variant.name}: {attempt.verdict}"
    if attempt.verdict is Verdict.MATCH:
        heading += f" (worst gradient error {attempt.max_error:.1e})"
    style = "red" if outcome.surprise else "green" if attempt.verdict is Verdict.MATCH else "yellow"
    yield Text(heading, f"bold {style}")

    bites = variant.expect is not Verdict.MATCH or variant.warns
    spared = variant.expect is not Verdict.MATCH and attempt.verdict is Verdict.MATCH
    spared = spared and not (outcome.fixes or outcome.surprise)
    cured = outcome.fixes and bites and not (gone and variant.bug == bug.id)
    difference = first_difference(attempt.measures)
    reason = shortened(attempt.reason, _LONGEST_ERROR)
    rows = [
        ("SURPRISE", outcome.surprise),
        ("seen", reason),
        ("parameters", some(difference.parameters) if difference else ""),
        ("warning", f"... {warning} ..." if outcome.warned else ""),
        ("bug", outcome.bug if outcome.bug and outcome.bug != bug.id else ""),
        ("also fixed", catalogue.name_fixes(fix for fix in outcome.fixes if fix != bug.id)),
        ("here", "This variant does not show the bug on this stack." if spared else ""),
        ("unfixed" if cured else "elsewhere" if spared or (outcome.fixes and bites) else "why", variant.why),
    ]
    yield Text(labelled([("seen", reason)] if attempt.verdict is Verdict.UNSUPPORTED else rows))
    if outcome.surprise and outcome.log:
        for line in outcome.log.splitlines()[-_LOG_LINES:]:
            yield Text(printable(f"  | {line}"))
    yield Text()


def _is_gone(bug: Bug, found: Reproduced) -> bool:
    """By what was seen, whatever the catalogue says of this release: the stack may be patched."""
    first = found.unfixed or found.outcomes[0]
    lingers = any(outcome.bug == bug.id or outcome.warned for outcome in (first, *found.outcomes))
    return first.attempt.verdict is Verdict.MATCH and not first.fixes and not lingers


def _next_command(bug: Bug, found: Reproduced, fixed: bool, original: bool) -> tuple[str, str]:
    """What is worth running next, and the command."""
    command = f"ddp-repro run {bug.id}"
    first = found.outcomes[0].prediction.verdict
    if bug.original and not original and (first is Verdict.UNSUPPORTED or not bug.affects(found.environment)):
        return "To run it on a stack that has the bug:", f"{command}{' --fix' * fixed} --original"
    kind = bug.fix.kind if bug.fix else "fix"
    if _is_gone(bug, found):
        gone = "The bug is gone from this stack, so nothing needs applying. To test it in more settings:"
        return gone, "ddp-repro matrix --expect match"
    if fixed:
        return (f"To copy the {kind}:", f"ddp-repro bugs {bug.id} --patch") if found.as_expected else ("", "")
    return (f"To prove the {kind}:", f"{command} --fix{' --original' * original}") if bug.fix else ("", "")


def text(bug: Bug, found: Reproduced, fixed: bool, original: bool) -> Text:
    about = [
        ("stack", f"Python {found.environment.python}, {summary.stack(found.environment)}"),
        ("chosen", bug.original.note if original and bug.original else ""),
        ("ranks", str(found.script.world_size)),
        (bug.fix.kind, bug.fix.description) if fixed and bug.fix else ("", ""),
        ("script", export_command(bug) or str(found.script.path)),
    ]
    for outcome in found.outcomes:
        for note in outcome.attempt.notes:
            if ("note", note) not in about:
                about.append(("note", note))
    lines = [Text(wrap(f"{bug.id}: {bug.title}"), "bold"), Text(labelled(about) + "\n")]
    surprises = skipped = 0
    for outcome in found.outcomes:
        lines += _outcome(bug, outcome, found.script.warning, _is_gone(bug, found))
        surprises += bool(outcome.surprise)
        skipped += outcome.attempt.verdict is Verdict.UNSUPPORTED
    if surprises:
        lines.append(Text(f"{summary.count(surprises, 'variant')} not as predicted.", "bold red"))
    elif skipped == len(found.outcomes):
        lines.append(Text("No variant can run on this stack, so nothing was proved.", "bold yellow"))
    else:
        but = f" {summary.count(skipped, 'variant')} cannot run on this stack." if skipped else ""
        lines.append(Text(f"All as predicted.{but}", "bold green"))
    if fixed and _is_gone(bug, found):
        lines.append(Text("It matches without --fix too, so this run proves no cure.", "bold yellow"))
    purpose, command = _next_command(bug, found, fixed, original)
    return Text("\n").join([*lines, *([Text(f"{purpose}\n  {command}")] if command else [])])
