"""Chooses which axes of a matrix go across and which go down. The page's script draws the grid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_MOST_COLUMNS = 18  # with the rows' labels, as many as a laptop's screen shows without scrolling
_MOST_LEVELS = 4  # the headings stay on the screen, and more would cover half of a phone's
_LEAST_FILL = 0.5  # with more gaps than cells, the eye no longer follows a row
# The axes that most often decide a verdict go across, where a pattern is easiest to see.
_ACROSS = ("static_graph", "accumulate_grad_batches", "optimization", "checkpointing", "find_unused_parameters")
_WHAT_RAN = ("workload", "framework")  # their names are long, and read best at the start of a row

Settings = Mapping[str, str]  # a cell's value of each axis that varies


@dataclass(frozen=True)
class Grid:
    across: list[str]
    down: list[str]


def _headings(cells: Sequence[Settings], axes: Sequence[str]) -> int:
    distinct = set()
    for cell in cells:
        distinct.add(tuple(map(cell.__getitem__, axes)))
    return len(distinct)


def _fill(cells: Sequence[Settings], across: Sequence[str], axes: Sequence[str]) -> float:
    """The share of the grid's places that hold a cell, or 0 if it is too wide."""
    columns = _headings(cells, across)
    if columns > _MOST_COLUMNS:
        return 0.0
    return len(cells) / (columns * _headings(cells, [axis for axis in axes if axis not in across]))


def _preference(axis: str) -> int:
    return _ACROSS.index(axis) if axis in _ACROSS else len(_ACROSS) + (axis in _WHAT_RAN)


def lay_out(cells: Sequence[Settings], axes: Sequence[str]) -> Grid:
    """Moves axes across one by one, each time the one that leaves the fewest gaps where a suite excludes cells."""
    across: list[str] = []
    down = sorted(axes, key=_preference)
    while len(down) > 1 and len(across) < _MOST_LEVELS:
        fills = {axis: _fill(cells, [*across, axis], axes) for axis in down}
        fullest = max(fills, key=fills.__getitem__)
        if fills[fullest] < _LEAST_FILL:
            break
        across.append(fullest)
        down.remove(fullest)
    down.sort(key=lambda axis: axis not in _WHAT_RAN)
    return Grid(across, down)
