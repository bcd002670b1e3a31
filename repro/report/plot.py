"""The geometry of the plot of error by optimizer step. The template draws it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..outcome import Comparison, Measure

LEFT, RIGHT, TOP, BOTTOM = 52, 410, 12, 172
# Exact zero and infinity have no place on a logarithmic axis, so each gets the row beyond its end.
_LOWEST, _HIGHEST = -10, 2
_TICKS = {_LOWEST: "0", -8: "1e-8", -6: "1e-6", -4: "1e-4", -2: "1e-2", 0: "1", _HIGHEST: "inf"}
_MOST_STEP_LABELS = 10

# Lines differ in marker as well as colour.
_STYLES = {
    Comparison.REPLAY: ("one device", "●"),
    Comparison.LARGE_BATCH: ("one large batch", "▲"),
    Comparison.UPDATE: ("weight update", "□"),
    Comparison.RANK_GRADIENTS: ("gradients between ranks", "◇"),
    Comparison.RANK_WEIGHTS: ("weights between ranks", "+"),
}


@dataclass(frozen=True)
class Series:
    comparison: Comparison
    label: str
    marker: str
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


def plot(measures: Sequence[Measure]) -> Plot | None:
    if not measures:
        return None
    last = max(1, *(measure.step for measure in measures))

    def x(step: int) -> int:
        return round(LEFT + (step - 0.5) / last * (RIGHT - LEFT))

    series = []
    for comparison, (label, marker) in _STYLES.items():
        own = sorted((m for m in measures if m.comparison is comparison), key=lambda measure: measure.step)
        if own:
            points = tuple((x(measure.step), _height(measure.error)) for measure in own)
            worst = max(own, key=lambda measure: (not measure.holds, measure.error))
            series.append(
                Series(comparison, label, marker, points, worst.error, worst.bound, _height(worst.bound), worst.holds)
            )
    columns = tuple((x(step), step) for step in range(1, last + 1, math.ceil(last / _MOST_STEP_LABELS)))
    return Plot(tuple(series), tuple((_y(exponent), label) for exponent, label in _TICKS.items()), columns)
