"""What a matrix run comes to, for the terminal and the page alike."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from .. import catalogue
from ..axes import spell
from ..cell import AXES, Cell
from ..outcome import Environment, Outcome, Results, Verdict
from .triggers import trigger, varying_axes


@dataclass(frozen=True)
class BugSummary:
    id: str
    title: str
    cells: str
    trigger: str
    fix: str


def count(number: int, noun: str = "cell") -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def stack(environment: Environment) -> str:
    named = {
        "torch": environment.torch,
        "Lightning": environment.lightning or environment.pytorch_lightning,
        "transformers": environment.transformers,
        "accelerate": environment.accelerate,
    }
    versions = ", ".join(f"{name} {version}" for name, version in named.items() if version)
    return f"{versions}; {environment.backend} on {environment.device}"


def _bug_summary(bug_id: str, outcomes: Sequence[Outcome]) -> BugSummary:
    struck = [outcome for outcome in outcomes if outcome.bug == bug_id]
    # A file from a later release may name a bug that this one does not know.
    bug = next((bug for bug in catalogue.bugs() if bug.id == bug_id), None)
    verdicts = ", ".join(sorted({str(outcome.attempt.verdict) for outcome in struck}))
    fixed = [outcome.fixed for outcome in struck if outcome.fixed]
    cured = sum(entry.attempt.verdict is Verdict.MATCH for entry in fixed)
    fix = bug.advice if bug else ""
    if fixed:
        also = sorted({other for entry in fixed for other in entry.fixes} - {bug_id})
        fix = f"{bug.fix.summary}. " if bug and bug.fix else ""
        fix += f"{cured} of {len(fixed)} then match" + (f", some also needing {' and '.join(also)}" if also else "")
    title = bug.title if bug else ""
    return BugSummary(bug_id, title, f"{count(len(struck))} ({verdicts})", trigger(bug_id, outcomes), fix)


def by_bug(results: Results) -> list[BugSummary]:
    """The bug that struck most cells comes first."""
    struck = Counter(outcome.bug for outcome in results.outcomes if outcome.bug)
    return [_bug_summary(bug_id, results.outcomes) for bug_id, _ in struck.most_common()]


def rerun_words(results: Results) -> dict[Cell, list[str]]:
    """For each cell, the words of the command that runs just it."""
    # A selection or a shard may hold one value of an axis on which the whole suite varies.
    whole = results.complete and not results.shard and "--only" not in results.arguments
    axes = varying_axes(outcome.cell for outcome in results.outcomes) if whole else list(AXES)
    flags = list(results.arguments[: [*results.arguments, "--only"].index("--only")])
    start = ["ddp-repro", "matrix", *flags, *(["--only"] if axes else [])]
    return {
        outcome.cell: [shlex.quote(w) for w in (*start, *(f"{a}={spell(getattr(outcome.cell, a))}" for a in axes))]
        for outcome in results.outcomes
    }


def totals(results: Results) -> str:
    outcomes = results.outcomes
    direct = sum(outcome.attempt.verdict is Verdict.MATCH for outcome in outcomes)
    finals = Counter(outcome.final.verdict for outcome in outcomes)
    parts: dict[str, int] = {"match": direct, "match with fixes": finals.pop(Verdict.MATCH, 0) - direct}
    parts.update((verdict.value, number) for verdict, number in finals.items())
    return f"{count(len(outcomes))}: " + ", ".join(f"{number} {name}" for name, number in parts.items() if number)


def conclusion(results: Results) -> str:
    surprises = sum(not outcome.as_expected for outcome in results.outcomes)
    matches = [outcome.final for outcome in results.outcomes if outcome.final.verdict is Verdict.MATCH]
    sentences = [f"{count(surprises)} not as predicted." if surprises else "All as predicted."]
    if not results.complete:
        sentences = [
            f"Incomplete: {count(results.planned - len(results.outcomes))} did not run.",
            *sentences[:surprises],
        ]
    if matches:
        sentences.append(f"Worst gradient error of a match: {max(match.max_error or 0.0 for match in matches):.1e}.")
    elif all(outcome.attempt.verdict is Verdict.UNSUPPORTED for outcome in results.outcomes):
        sentences.append("No cell ran, so nothing was proved.")
    return " ".join(sentences)
