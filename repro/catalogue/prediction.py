"""What the catalogue expects of a cell, and what it makes of the result."""

from __future__ import annotations

from collections.abc import Iterable

from ..cell import Cell, Traits
from ..outcome import Attempt, Environment, Prediction, Verdict
from . import Bug, bugs, candidates, find


def striking(cell: Cell, traits: Traits, environment: Environment) -> list[Bug]:
    """The bugs that the cell triggers on this stack, in the order that they would show."""
    found = [bug for bug in bugs() if bug.strikes(cell, traits, environment) and bug.affects(environment)]
    return sorted(found, key=lambda bug: bug.onset)


def predict(cell: Cell, traits: Traits, environment: Environment) -> Prediction:
    for bug in striking(cell, traits, environment):
        return Prediction(bug.symptom, bug.id)
    return Prediction(Verdict.MATCH)


def explanation(attempt: Attempt, cell: Cell, traits: Traits, environment: Environment) -> str | None:
    """The bug that explains what was seen. A crash needs the bug's signature, and its trigger settles a tie."""
    triggered = striking(cell, traits, environment)
    if attempt.verdict is Verdict.MISMATCH:
        return next((bug.id for bug in triggered if bug.symptom is Verdict.MISMATCH), None)
    if attempt.verdict is not Verdict.CRASH:
        return None
    first = attempt.failures[0]
    likely = [bug for bug in triggered if bug.signed(first.text)] or candidates(first.text, first.traceback)
    return likely[0].id if likely else None


def with_fixes(cell: Cell, fix_ids: Iterable[str]) -> Cell:
    """The settings that are in force once the fixes have replaced some."""
    for fix in (find(bug_id).fix for bug_id in fix_ids):
        cell = cell.changed(fix.overrides(cell)) if fix else cell
    return cell


def cure(seen: str, cell: Cell, traits: Traits, environment: Environment) -> tuple[str, ...]:
    """The fix for the bug that was seen, and for each that hides behind it or that those fixes bring on."""
    chosen: list[str] = []
    waiting = [find(seen)]
    while waiting := [bug for bug in waiting if bug.fix and bug.id not in chosen]:
        chosen.append(waiting[0].id)
        waiting = striking(with_fixes(cell, chosen), traits, environment)
    return tuple(chosen)


def surprise(prediction: Prediction, attempt: Attempt, bug: str | None, fixed: Attempt | None) -> str:
    """How the result differs from the prediction, or the empty string."""
    expected = f"{prediction.verdict} ({prediction.bug})" if prediction.bug else str(prediction.verdict)
    if prediction.bug and attempt.verdict is Verdict.MATCH:
        return f"{prediction.bug} no longer fails here, so upstream may have fixed it"
    if attempt.verdict is not prediction.verdict or bug != prediction.bug:
        seen = f"{attempt.verdict} ({bug})" if bug else str(attempt.verdict)
        unsigned = " with another error" if attempt.verdict is prediction.verdict and not bug else ""
        return f"expected {expected}, got {seen}{unsigned}"
    if fixed and fixed.verdict is not Verdict.MATCH:
        return f"{expected} as predicted, but {fixed.verdict} with its fixes"
    return ""
