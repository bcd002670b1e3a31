"""The geometry of the plots of error by optimizer step. The template draws them.

Each comparison has a plot of its own, since in a sound run several are exactly zero and would hide each other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.outcome import Comparison, Measure

LEFT, RIGHT, TOP, BOTTOM = 34, 164, 8, 104
# Exact zero and infinity have no place on a logarithmic axis, so each gets the row beyond its end.
_LOWEST, _HIGHEST = -10, 2
_TICKS = {_LOWEST: "0", -8: "1e-8", -4: "1e-4", 0: "1", _HIGHEST: "inf"}
_MOST_STEP_LABELS = 5  # more would touch one another

_LABELS = {
    Comparison.REPLAY: "gradients against one device",
    Comparison.LARGE_BATCH: "gradients against one large batch",
    Comparison.UPDATE: "weight update against one device",
    Comparison.RANK_GRADIENTS: "gradients between ranks",
    Comparison.RANK_WEIGHTS: "weights between ranks",
    Comparison.UNBROKEN: "gradients and weights against the run that saved",
    Comparison.SAMPLES: "share of samples that the run that saved did not have there",
}


@dataclass(frozen=True)
class Series:
    comparison: Comparison
    label: str
    points: tuple[tuple[int, int], ...]
    worst: float
    bound: float
    bound_y: int
    holds: bool


@dataclass(frozen=True)
class Plot:
    series: tuple[Series, ...]
    rows: tuple[tuple[int, str], ...]
    columns: tuple[tuple[int, int], ...]


def _y(exponent: float) -> int:
    return round(BOTTOM - (exponent - _LOWEST) / (_HIGHEST - _LOWEST) * (BOTTOM - TOP))


def _height(error: float) -> int:
    if not math.isfinite(error):
        return _y(_HIGHEST)
    return _y(min(max(math.log10(error), _LOWEST + 1), _HIGHEST - 1) if error > 0 else _LOWEST)


def _x(step: int, last: int) -> int:
    return round(LEFT + (step - 0.5) / last * (RIGHT - LEFT))


def _series(comparison: Comparison, measures: Sequence[Measure], last: int) -> Series:
    points = tuple((_x(measure.step, last), _height(measure.error)) for measure in measures)
    worst = max(measures, key=lambda measure: (not measure.holds, measure.error))
    return Series(comparison, _LABELS[comparison], points, worst.error, worst.bound, _height(worst.bound), worst.holds)


def plot(measures: Sequence[Measure]) -> Plot | None:
    if not measures:
        return None
    by_step = sorted(measures, key=lambda measure: measure.step)
    last = max(1, by_step[-1].step)
    series = []
    for comparison in _LABELS:
        if own := [measure for measure in by_step if measure.comparison is comparison]:
            series.append(_series(comparison, own, last))
    rows, columns = [], []
    for exponent, label in _TICKS.items():
        rows.append((_y(exponent), label))
    for step in range(1, last + 1, math.ceil(last / _MOST_STEP_LABELS)):
        columns.append((_x(step, last), step))
    return Plot(tuple(series), tuple(rows), tuple(columns))
