"""What the catalogue expects of a cell, and what it makes of the result."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable

from ..core.cell import Buckets, Cell, Compile
from ..core.outcome import Attempt, Environment, Failure, Prediction, Verdict
from ..core.parity import differs_in_samples
from ..core.traits import Traits
from . import Bug, bugs, candidates, find
from .entry import Onset


def _as_ddp_sees_them(cell: Cell, traits: Traits) -> Traits:
    """The backward of one compiled graph reaches every trainable parameter that its forward read."""
    one_graph = cell.compile is Compile.DDP_OPTIMIZER and cell.buckets is Buckets.ONE
    dropped = traits.runs_a_layer_in_vain and not traits.returns_an_unused_output  # from the graph, as dead code
    if one_graph and traits.runs_every_layer and not (traits.unfreezes_parameters or dropped):
        return dataclasses.replace(traits, leaves_parameters_unused=False, graph_changes=False)
    return traits


def striking(cell: Cell, traits: Traits, environment: Environment) -> list[Bug]:
    """The bugs that the cell triggers on this stack, in the order that they would show."""
    traits = _as_ddp_sees_them(cell, traits)
    found = [bug for bug in bugs() if bug.strikes(cell, traits, environment) and bug.affects(environment)]
    return sorted(found, key=lambda bug: bug.onset)


def predict(cell: Cell, traits: Traits, environment: Environment) -> Prediction:
    for bug in striking(cell, traits, environment):
        return Prediction(bug.symptom, bug.id)
    return Prediction(Verdict.MATCH)


def explanation(attempt: Attempt, cell: Cell, traits: Traits, environment: Environment) -> str | None:
    """The bug that explains what was seen. A crash needs the bug's signature, and its trigger settles a tie."""
    triggered = striking(cell, traits, environment)
    for bug in triggered:
        if shows(bug, attempt):
            return bug.id
    return signed_bug(attempt.failures[0], ()) if attempt.verdict is Verdict.CRASH else None


def shows(bug: Bug, attempt: Attempt) -> bool:
    """Whether a bug that is triggered can look like this."""
    if attempt.verdict is Verdict.CRASH:
        error = f"{attempt.failures[0].text}\n{attempt.failures[0].cause}"
        return bug.signed(error) or any(re.search(pattern, error) for pattern in bug.also_raises)
    return attempt.verdict in bug.symptoms and differs_in_samples(attempt) == (bug.onset is Onset.IN_THE_SAMPLES)


def signed_bug(failure: Failure, expected: Iterable[Bug]) -> str | None:
    """The bug whose signature the failure has. One that was expected comes before any other."""
    for bug in expected:
        if bug.signed(failure.text):
            return bug.id
    likely = candidates(failure.text, failure.traceback)
    return likely[0].id if likely else None


def hidden_behind(seen: str, cell: Cell, traits: Traits, environment: Environment) -> tuple[str, ...]:
    """The other bugs that the cell triggers."""
    return tuple(bug.id for bug in striking(cell, traits, environment) if bug.id != seen)


def with_fixes(cell: Cell, traits: Traits, fix_ids: Iterable[str]) -> Cell:
    """The settings that are in force once the fixes have replaced some. Each goes by what the script has set."""
    changes: dict[str, object] = {}
    for bug_id in fix_ids:
        if fix := find(bug_id).fix:
            changes.update(fix.overrides(cell, traits))
    return cell.changed(changes)


def cure(seen: str, cell: Cell, traits: Traits, environment: Environment) -> tuple[str, ...]:
    """The fix for the bug that was seen, and for each that hides behind it and that no fix so far brings along.

    Empty where they cannot make the cell match: one of them needs another torch, or a bug without a fix strikes it too.
    """
    chosen: list[str] = []
    covered: set[str] = set()
    waiting = [find(seen)]
    while fixable := [(bug.id, bug.fix) for bug in waiting if bug.fix and bug.id not in covered]:
        bug_id, fix = fixable[0]
        chosen.append(bug_id)
        covered.update([bug_id, *fix.brings])
        waiting = striking(with_fixes(cell, traits, chosen), traits, environment)
    fixed = with_fixes(cell, traits, chosen)
    for bug in (*map(find, chosen), *striking(fixed, traits, environment)):
        if not bug.fix or not bug.fix.works_on(environment):
            return ()
    return tuple(chosen)


def surprise(prediction: Prediction, attempt: Attempt, bug: str | None, fixed: Attempt | None) -> str:
    """How the result differs from the prediction, or the empty string."""
    expected = f"{prediction.verdict} ({prediction.bug})" if prediction.bug else str(prediction.verdict)
    if prediction.bug and attempt.verdict is Verdict.MATCH:
        return f"{prediction.bug} no longer fails here, so upstream may have fixed it"
    # A reproduction's variant may show its bug in a way of its own, and must then show just that.
    usual = find(prediction.bug).symptoms if prediction.bug else ()
    foreseen = usual if prediction.verdict in usual else (prediction.verdict,)
    if attempt.verdict not in foreseen or bug != prediction.bug:
        seen = f"{attempt.verdict} ({bug})" if bug else str(attempt.verdict)
        unsigned = " with another error" if attempt.verdict is prediction.verdict and not bug else ""
        return f"expected {expected}, got {seen}{unsigned}"
    if fixed and fixed.verdict is not Verdict.MATCH:
        return f"{expected} as predicted, but {fixed.verdict} with its fixes"
    return ""
