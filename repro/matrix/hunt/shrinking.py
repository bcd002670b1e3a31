"""From a failing cell to the smallest one that fails in the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ...core.cell import AXES, Cell
from .draws import features, simplest_first


def _simpler(cell: Cell, name: str) -> Iterator[Cell]:
    for value in simplest_first(name, {}):
        if value == getattr(cell, name):
            return
        yield cell.changed({name: value})


def shrink(cell: Cell, still_fails: Callable[[Cell], bool]) -> Cell:
    """No one setting of the result can be made simpler. The last axes go first, as they are the slowest."""
    while True:
        before = cell
        for name in reversed(AXES):
            cell = next(filter(still_fails, _simpler(cell, name)), cell)
        if cell == before:
            return cell


def contains(cell: Cell, trigger: Cell) -> bool:
    """Whether a cell has every feature of a smaller one."""
    return set(features(trigger)) <= set(features(cell))
