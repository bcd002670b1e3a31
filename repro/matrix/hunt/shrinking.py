"""From a failing cell to the smallest one that fails in the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ...core.cell import AXES, Cell
from ...core.graph import GRAPH, is_a_graph, parse
from . import models
from .draws import PLAINEST, ingredients, simplest_first


def _simpler(cell: Cell, name: str) -> Iterator[Cell]:
    if name == "workload" and is_a_graph(cell.workload):
        for workload in (PLAINEST.workload, *models.smaller(parse(cell.workload))):
            yield cell.changed({name: str(workload)})
        return
    for value in simplest_first(name, {}):
        if value in (getattr(cell, name), GRAPH):
            return
        yield cell.changed({name: value})


def shrink(cell: Cell, still_fails: Callable[[Cell], bool]) -> Cell:
    """No one setting or step of the result can be made simpler. The last axes go first, as they are the slowest."""
    while True:
        before = cell
        for name in reversed(AXES):
            while simpler := next(filter(still_fails, _simpler(cell, name)), None):
                cell = simpler
        if cell == before:
            return cell


def contains(cell: Cell, trigger: Cell) -> bool:
    """Whether a cell has every feature of a smaller one, and every kind of step that its model has."""
    return set(ingredients(trigger)) <= set(ingredients(cell))
