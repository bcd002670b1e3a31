"""Which cells a hunt tries, and in what order. The order follows from the seed alone, so a hunt can be resumed."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

from ...core.cell import AXES, Cell, Framework, Strategy
from ...core.outcome import Prediction, Verdict
from ..choices import Choices
from ..support import foreign_to

# Raw torch expresses every axis, and a fault that it shows is torch's own.
PLAINEST = Cell(framework=Framework.TORCH)

# How often an axis leaves its plainest value. With five or six features a cell covers many pairs, and few enough
# that a known bug does not hide most cells.
_USUAL_CHANCE = 0.35
# The first two have many values, and the last two take ten times as long as other cells.
_CHANCE = {"workload": 0.8, "accumulate_grad_batches": 0.6, "framework": 0.2, "strategy": 0.15, "compile": 0.05}
# Candidates for each draw. More would cover the triples a little sooner, and cost more than a cell does.
_CANDIDATES = 4
# A cell that a known bug strikes shows nothing behind that bug. A few are kept, to see the known ones too.
_KNOWN_BUG_CHANCE = 0.1
# After so many candidates in a row that cannot run or have run, there are no others.
_MOST_MISSES = 5000

_Setting = tuple[str, Any]


def features(cell: Cell) -> list[_Setting]:
    """The settings in which a cell differs from the plainest."""
    return [(name, getattr(cell, name)) for name in AXES if getattr(cell, name) != getattr(PLAINEST, name)]


def simplest_first(name: str, only: Choices) -> list[Any]:
    values = list(only.get(name, AXES[name].values))
    return sorted(values, key=lambda value: value != getattr(PLAINEST, name))


class Draws:
    """Each cell once: first those that cover new pairs of features, then new triples, then any."""

    def __init__(self, seed: int, only: Choices, predict: Callable[[Cell], Prediction]) -> None:
        self._random, self._predict = random.Random(seed), predict
        self._values = {name: simplest_first(name, only) for name in AXES}
        self._drawn: set[Cell] = set()
        self._covered: set[tuple[_Setting, ...]] = set()

    def __iter__(self) -> Iterator[Cell]:
        while candidates := list(itertools.islice(self._candidates(), _CANDIDATES)):
            cell, prediction = max(candidates, key=self._novelty)
            self._drawn.add(cell)
            if not prediction.bug:
                for size in (1, 2, 3):
                    self._covered.update(itertools.combinations(features(cell), size))
            yield cell

    def _novelty(self, candidate: tuple[Cell, Prediction]) -> list[bool]:
        """A new feature goes before a new pair, and that before a new triple."""
        settings = features(candidate[0])
        # Only whether, not how many: by count the cell with most features would always win, and those are the slowest.
        return [not self._covered.issuperset(itertools.combinations(settings, size)) for size in (1, 2, 3)]

    def _candidates(self) -> Iterator[tuple[Cell, Prediction]]:
        for _ in range(_MOST_MISSES):
            cell = self._any_cell()
            if cell in self._drawn:
                continue
            prediction = self._predict(cell)
            wanted = not prediction.bug or self._random.random() < _KNOWN_BUG_CHANCE
            if wanted and prediction.verdict is not Verdict.UNSUPPORTED:
                yield cell, prediction

    def _any_cell(self) -> Cell:
        """Settings that exclude each other are not drawn together, or a rare strategy would hardly ever come up."""
        settings: dict[str, Any] = {}
        for name, (plainest, *others) in self._values.items():
            leaves = others and self._random.random() < _CHANCE.get(name, _USUAL_CHANCE)
            settings[name] = self._random.choice(others) if leaves else plainest
        strategy = settings["strategy"]
        for name in foreign_to(strategy):
            settings[name] = self._values[name][0]
        if strategy is Strategy.HSDP:
            settings["world_size"] = max(self._values["world_size"])
        return PLAINEST.changed(settings)
