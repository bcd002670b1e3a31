"""What a reader of a matrix run needs first: what fails, what cures it, what did not run, and the matches' errors."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from .. import catalogue
from ..core.cell import AXES, Cell, Precision
from ..core.outcome import Comparison, Measure, Outcome, Results, Verdict
from ..core.parity import LARGE_BATCH_BOUND, REPLAY_BOUND
from .summary import count

FAILING = (Verdict.CRASH, Verdict.HANG, Verdict.MISMATCH)

_REFERENCES = {
    Comparison.REPLAY: "the same micro-batches on one device",
    Comparison.LARGE_BATCH: "one large batch",
}
_TIGHTEST = {Comparison.REPLAY: REPLAY_BOUND, Comparison.LARGE_BATCH: LARGE_BATCH_BOUND[Precision.FP32]}
_AXES_THAT_ROUND = ("precision", "comm_hook", "strategy")


@dataclass(frozen=True)
class Closeness:
    """The worst gradient error of the matches that one reference held to one bound."""

    error: str
    covers: str


def failing(results: Results) -> list[Outcome]:
    return [outcome for outcome in results.outcomes if outcome.attempt.verdict in FAILING]


def _tally(outcomes: Sequence[Outcome]) -> str:
    verdicts = Counter(outcome.attempt.verdict for outcome in outcomes)
    return ", ".join(f"{number} {verdict}" for verdict, number in verdicts.most_common())


def _remedy(outcome: Outcome) -> str:
    if outcome.fixed:
        return "Fixes cure" if outcome.final.verdict is Verdict.MATCH else "Fixes were tried, and do not cure"
    bug = catalogue.known(outcome.bug or "")
    if not bug:
        return "No known bug explains"
    return "A fix exists, but was not tried, for" if bug.fix else "There is no fix, only advice, for"


def _what_fails(results: Results) -> str:
    failed = failing(results)
    ran = [outcome for outcome in results.outcomes if outcome.attempt.verdict is not Verdict.UNSUPPORTED]
    if failed:
        verb = "fails" if len(failed) == 1 else "fail"
        return f"{len(failed)} of {count(len(ran))} {verb} on this stack: {_tally(failed)}."
    if any(outcome.attempt.verdict is Verdict.MATCH for outcome in ran):
        return f"No failure in the {count(len(ran))} that ran on this stack: {_tally(ran)}."
    return f"Nothing was proved on this stack: {_tally(ran) or 'no cell ran'}."


def _what_cures(results: Results) -> str:
    failed = failing(results)
    sentences = []
    for remedy, number in Counter(map(_remedy, failed)).most_common():
        sentences.append(f"{remedy} {'all ' if number == len(failed) > 1 else ''}{number}.")
    return " ".join(sentences)


def _what_did_not_run(results: Results) -> str:
    parts = []
    if not results.complete:
        parts.append(f"{count(results.planned - len(results.outcomes))} that this unfinished run did not reach")
    if unsupported := sum(outcome.attempt.verdict is Verdict.UNSUPPORTED for outcome in results.outcomes):
        parts.append(count(unsupported, "unsupported cell"))
    if results.shard and results.shard.count > 1:
        parts.append(count(results.shard.count - 1, "other shard"))
    if "--only" in results.arguments:
        parts.append("the cells that --only leaves out")
    return f"Not run: {'; '.join(parts)}." if parts else ""


def answer(results: Results) -> str:
    """It is often read or quoted alone, so it says itself which cells it does not speak for."""
    return " ".join(filter(None, [_what_fails(results), _what_cures(results), _what_did_not_run(results)]))


def _shared_rounding(cells: Sequence[Cell]) -> str:
    settings = []
    for axis in _AXES_THAT_ROUND:
        values = {getattr(cell, axis) for cell in cells}
        if AXES[axis].default not in values:
            settings.append(f"{axis}={' or '.join(sorted(map(str, values)))}")
    return f" with {' and '.join(settings)}" if settings else ""


def _closeness(comparison: Comparison, bound: float, measured: Sequence[tuple[Cell, Measure]]) -> Closeness:
    cells = list({cell for cell, _ in measured})
    worst = max(measure.error for _, measure in measured)
    which = f"{count(len(cells))} (bound {bound:g})"
    if bound > _TIGHTEST[comparison]:
        which = f"{count(len(cells))}{_shared_rounding(cells)} (looser bound {bound:g})"
    return Closeness(f"{worst:.1e}", f"against {_REFERENCES[comparison]}, in {which}")


def closeness(results: Results) -> list[Closeness]:
    """One figure for each reference and bound: a single one would hide the looser bounds, or be swamped by them."""
    measured = defaultdict(list)
    for outcome in results.outcomes:
        if outcome.final.verdict is Verdict.MATCH:
            for measure in outcome.final.measures:
                measured[measure.comparison, measure.bound].append((outcome.cell, measure))
    figures = []
    for reference in _REFERENCES:
        for comparison, bound in sorted(measured):
            if comparison is reference:
                figures.append(_closeness(comparison, bound, measured[comparison, bound]))
    return figures
