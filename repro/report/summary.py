"""What a matrix run comes to, for the terminal and the page alike."""

from __future__ import annotations

import contextlib
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from .. import catalogue
from ..catalogue import Bug
from ..core.axes import spell
from ..core.cell import AXES, Cell
from ..core.errors import BadInput
from ..core.outcome import REHEARSAL, Environment, Expectation, Outcome, Results, Verdict
from .triggers import trigger, varying_axes


@dataclass(frozen=True)
class BugSummary:
    id: str
    title: str
    cells: str
    trigger: str
    fix: str
    fix_kind: str
    fixes: list[str]  # its own, and each that any of its cells needed


def count(number: int, noun: str = "cell") -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def stack(environment: Environment) -> str:
    named = {
        "torch": environment.described("torch"),
        "Lightning": environment.described("lightning") or environment.described("pytorch-lightning"),
        "transformers": environment.described("transformers"),
        "accelerate": environment.described("accelerate"),
    }
    versions = ", ".join(f"{name} {version}" for name, version in named.items() if version)
    return f"{versions}; {where(environment.backend, environment.device)}"


def with_flags(name: str, flags: Sequence[str]) -> str:
    return f"{name} ({shlex.join(flags)})" if flags else name


def selection(results: Results) -> str:
    """The suite, with every flag that chose its cells or how they ran."""
    flags = list(results.arguments)
    if "--suite" in flags:
        place = flags.index("--suite")
        del flags[place : place + 2]
    shard = f", shard {results.shard.index}/{results.shard.count}" if results.shard else ""
    return with_flags(results.suite, flags) + shard


def what_ran(results: Results) -> str:
    return f"Suite {selection(results)} on {stack(results.environment)}"


def where(backend: str, device: str) -> str:
    return f"{device}, with {backend}" if device == REHEARSAL else f"{backend} on {device}"


def _other_fixes(bug_id: str, struck: Sequence[Outcome]) -> list[str]:
    """Those that any of the cells needed, and that the bug's own fix does not bring along."""
    needed: set[str] = set()
    for outcome in struck:
        needed.update(outcome.fixed.fixes if outcome.fixed else ())
    bug = catalogue.known(bug_id)
    return sorted(needed - {bug_id, *(bug.fix.brings if bug and bug.fix else ())})


def _needed_by_all(fix_id: str, struck: Sequence[Outcome]) -> bool:
    return all(fix_id in outcome.fixed.fixes for outcome in struck if outcome.fixed)


def _what_the_fix_did(bug_id: str, bug: Bug | None, struck: Sequence[Outcome]) -> str:
    """Empty if no cell ran again with fixes."""
    tried = cured = 0
    for outcome in struck:
        if outcome.fixed:
            tried += 1
            cured += outcome.fixed.attempt.verdict is Verdict.MATCH
    if not tried:
        return ""
    description = f"{bug.fix.description}. " if bug and bug.fix else ""
    always: list[str] = []
    sometimes: list[str] = []
    for other in _other_fixes(bug_id, struck):
        (always if _needed_by_all(other, struck) else sometimes).append(other)
    also = f", with {catalogue.name_fixes(always)} as well" if always else ""
    also += f", some also needing {catalogue.name_fixes(sometimes)}" if sometimes else ""
    return f"{description}{cured} of {tried} then match{also}"


def _cells(bug_id: str, struck: Sequence[Outcome]) -> str:
    shown = [outcome for outcome in struck if outcome.bug == bug_id]
    verdicts = ", ".join(sorted({str(outcome.attempt.verdict) for outcome in shown}))
    if not shown:
        verdicts = "another bug shows first"
    elif len(shown) < len(struck):
        verdicts = f"{len(shown)} {verdicts}, {len(struck) - len(shown)} where another bug shows first"
    return f"{count(len(struck))} ({verdicts})"


def _bug_summary(bug_id: str, struck: Sequence[Outcome], outcomes: Sequence[Outcome]) -> BugSummary:
    bug = catalogue.known(bug_id)
    title, advice = (bug.title, bug.advice) if bug else ("", "")
    fix = _what_the_fix_did(bug_id, bug, struck)
    kind = "advice"
    if fix:
        kind = bug.fix.kind if bug and bug.fix else "fix"
    fixes = [bug_id, *_other_fixes(bug_id, struck)]
    return BugSummary(bug_id, title, _cells(bug_id, struck), trigger(bug_id, outcomes), fix or advice, kind, fixes)


def by_bug(results: Results) -> list[BugSummary]:
    """The bug that most cells have comes first."""
    struck = defaultdict(list)
    for outcome in results.outcomes:
        for bug_id in outcome.bugs:
            struck[bug_id].append(outcome)
    worst_first = sorted(struck, key=lambda bug_id: -len(struck[bug_id]))
    return [_bug_summary(bug_id, struck[bug_id], results.outcomes) for bug_id in worst_first]


def _telling_axes(results: Results, cells: Sequence[Cell]) -> list[str]:
    """The axes that tell one cell from the rest of its suite, of which a selection or a shard shows only a part."""
    if results.complete and not results.shard and "--only" not in results.arguments:
        return varying_axes(cells)
    if "--matrix" not in results.arguments:
        # Another release may have shipped other suites, and a report must work on a node without PyYAML.
        with contextlib.suppress(BadInput, ImportError):
            from ..matrix.suites import load_suite

            return varying_axes([*load_suite(name=results.suite).cells(), *cells])
    return list(AXES)


def rerun_words(results: Results) -> dict[Cell, list[str]]:
    """For each cell, the words of the command that runs just it."""
    cells = [outcome.cell for outcome in results.outcomes]
    axes = _telling_axes(results, cells)
    flags = list(results.arguments[: [*results.arguments, "--only"].index("--only")])
    start = ["ddp-repro", "matrix", *flags, *(["--only"] if axes else [])]
    commands = {}
    for cell in cells:
        words = list(start)
        for axis in axes:
            words.append(f"{axis}={spell(getattr(cell, axis))}")
        commands[cell] = list(map(shlex.quote, words))
    return commands


def export_words(cell: Cell) -> list[str]:
    settings = [f"{name}={spell(getattr(cell, name))}" for name in AXES if getattr(cell, name) != AXES[name].default]
    return ["ddp-repro", "export", *(["--only"] if settings else []), *map(shlex.quote, settings)]


def totals(results: Results) -> str:
    tally = Counter({"match": 0, "match with fixes": 0})  # these two lead
    for outcome in results.outcomes:
        cured = outcome.final.verdict is Verdict.MATCH and outcome.attempt.verdict is not Verdict.MATCH
        tally["match with fixes" if cured else outcome.final.verdict.value] += 1
    parts = ", ".join(f"{number} {name}" for name, number in tally.items() if number)
    return f"{count(len(results.outcomes))}: {parts}"


def conclusion(results: Results) -> str:
    surprises = unsupported = matches = 0
    for outcome in results.outcomes:
        surprises += not outcome.as_expected
        unsupported += outcome.attempt.verdict is Verdict.UNSUPPORTED
        matches += outcome.final.verdict is Verdict.MATCH
    sentences = [f"{count(surprises)} not as predicted." if surprises else "All as predicted."]
    if results.expect is Expectation.MATCH:
        passed = "Every cell that ran matches." if matches else "Not passed."
        sentences = [f"Expected match, without fixes: {count(surprises)} did not." if surprises else passed]
    if not results.complete:
        sentences = [
            f"Incomplete: {count(results.planned - len(results.outcomes))} did not run.",
            *sentences[:surprises],
        ]
    if unsupported == len(results.outcomes):
        sentences.append("No cell ran, so nothing was proved.")
    return " ".join(sentences)
