"""Judges a cell that resumes. Its ranks run twice: once without a stop, saving on the way, and once from that save.

That gives two histories, the unbroken one and the one that is joined at the save. One device replays each on the
samples that it really took, which shows lost weights or a lost optimizer in any order. Then their samples are compared.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence

from ..core import parity
from ..core.cell import Cell
from ..core.observed import samples_of
from ..core.outcome import Attempt, Comparison, Measure, Verdict
from ..core.trace import Trace

AFTER_THE_RESUME = "after the resume, "


def compare_samples(joined: Sequence[Trace], unbroken: Sequence[Trace], cell: Cell) -> list[Measure]:
    """For each step after the save, the share of the ranks that took other samples."""
    taken, wanted = (list(zip(*map(samples_of, ranks))) for ranks in (joined, unbroken))
    measures: list[Measure] = []
    for step, (own, theirs) in enumerate(itertools.zip_longest(taken, wanted), start=1):
        if own is None or theirs is None:
            detail = f"it ends after {len(taken)} steps, not {len(wanted)}"
            return [*measures, Measure(Comparison.SAMPLES, step, math.inf, 0.0, detail=detail)]
        if step > cell.resume.steps_before_the_save:
            others = [rank for rank in range(len(own)) if own[rank] != theirs[rank]]
            detail = f"rank {others[0]} took {list(own[others[0]])}, not {list(theirs[others[0]])}" if others else ""
            measures.append(Measure(Comparison.SAMPLES, step, len(others) / len(own), 0.0, detail=detail))
    return measures


def against_itself(joined: Sequence[Trace], unbroken: Sequence[Trace], cell: Cell) -> Attempt:
    """For gradients that no device can repeat. They can be compared only for as long as the samples are the same."""
    moved = parity.first_difference(compare_samples(joined, unbroken, cell))
    alike = [Trace(trace.steps[: moved.step - 1] if moved else trace.steps) for trace in joined]
    measures = [*parity.compare_ranks(unbroken), *parity.compare_with_unbroken(alike, unbroken)]
    max_error = max((measure.error for measure in measures), default=None)
    if difference := parity.first_difference(measures):
        return Attempt(Verdict.MISMATCH, parity.describe(difference), max_error, tuple(measures))
    reason = parity.proves_nothing(unbroken)
    return Attempt(Verdict.INCONCLUSIVE if reason else Verdict.MATCH, reason, max_error, tuple(measures))


def with_samples(attempt: Attempt, joined: Sequence[Trace], unbroken: Sequence[Trace], cell: Cell) -> Attempt:
    """``attempt`` is the verdict on the joined history's gradients. If they are wrong, that is told first."""
    samples = compare_samples(joined, unbroken, cell)
    if attempt.verdict is Verdict.MISMATCH:
        return dataclasses.replace(attempt, reason=f"{AFTER_THE_RESUME}{attempt.reason}")
    attempt = dataclasses.replace(attempt, measures=(*attempt.measures, *samples))
    if difference := parity.first_difference(samples):
        reason = f"{AFTER_THE_RESUME}{parity.describe(difference)}"
        return dataclasses.replace(attempt, verdict=Verdict.MISMATCH, reason=reason)
    return attempt
