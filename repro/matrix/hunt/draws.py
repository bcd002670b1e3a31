"""Which cells a hunt tries, and in what order. The order follows from the seed alone, so a hunt can be resumed."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

from ...core.cell import AXES, Cell, Framework, Strategy
from ...core.graph import GRAPH, is_a_graph, parse
from ...core.outcome import Prediction, Verdict
from ..choices import Choices
from ..support import contradiction, foreign_axes, not_expressed_by
from . import models

# Raw torch expresses every axis, and a fault that it shows is torch's own.
PLAINEST = Cell(framework=Framework.TORCH)

# How often an axis leaves its plainest value. With five or six features a cell covers many pairs, and few enough
# that a known bug does not hide most cells.
_USUAL_CHANCE = 0.35
# The first two have many values. The last four take several times as long as other cells.
_CHANCE = {"workload": 0.8, "accumulate_grad_batches": 0.6, "framework": 0.2}
_CHANCE |= {"strategy": 0.15, "compile": 0.05, "pipeline": 0.04, "resume": 0.04}
# Most of what goes wrong in a resume is in a framework's own way of saving, or in the loader.
_CHANCE_IN_A_RESUME = 0.7
# That a pipeline has replicas, and then that they are sharded.
_CHANCE_OF_REPLICAS = 0.6
# Of the cells that leave the plainest model, where graphs are allowed. There is no end of those.
_CHANCE_OF_A_GRAPH = 0.5
# Candidates for each draw. More would cover the triples a little sooner, and cost more than a cell does.
_CANDIDATES = 4
# A known bug that has no fix hides all else in its cells. A few are kept, to see the known ones too.
_KNOWN_BUG_CHANCE = 0.1
# After so many candidates in a row that cannot run or have run, there are no others.
_MOST_MISSES = 5000
# Enough for a draw's candidates, even where most settings cannot run with the workload.
_TRIES_WITH_ONE_WORKLOAD = 20

_Setting = tuple[str, Any]


def features(cell: Cell) -> list[_Setting]:
    """The settings in which a cell differs from the plainest."""
    return [(name, getattr(cell, name)) for name in AXES if getattr(cell, name) != getattr(PLAINEST, name)]


def ingredients(cell: Cell) -> list[_Setting]:
    """Its features, with the kinds of step in a graph in place of the graph's name."""
    if not is_a_graph(cell.workload):
        return features(cell)
    kinds = sorted({step.kind for step in parse(cell.workload).steps})
    return [*(feature for feature in features(cell) if feature[0] != "workload"), *(("step", kind) for kind in kinds)]


def simplest_first(name: str, only: Choices) -> list[Any]:
    values = list(only.get(name, AXES[name].values))
    return sorted(values, key=lambda value: value != getattr(PLAINEST, name))


class Draws:
    """Each cell once: first those that cover new pairs of features, then new triples, then any.

    ``predict`` says what a cell is expected to do once the fixes of its known bugs are applied.
    """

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
                    self._covered.update(itertools.combinations(ingredients(cell), size))
            yield cell

    def _novelty(self, candidate: tuple[Cell, Prediction]) -> list[bool]:
        """A new feature goes before a new pair, and that before a new triple."""
        settings = ingredients(candidate[0])
        # Only whether, not how many: by count the cell with most features would always win, and those are the slowest.
        return [not self._covered.issuperset(itertools.combinations(settings, size)) for size in (1, 2, 3)]

    def _candidates(self) -> Iterator[tuple[Cell, Prediction]]:
        """They share a workload for as long as that gives some, since each new graph must be measured in a process."""
        for attempt in range(_MOST_MISSES):
            if attempt % _TRIES_WITH_ONE_WORKLOAD == 0:
                workload = self._any_workload()
            cell = self._any_cell(workload)
            if cell in self._drawn or contradiction(cell):
                continue
            prediction = self._predict(cell)
            wanted = not prediction.bug or self._random.random() < _KNOWN_BUG_CHANCE
            if wanted and prediction.verdict is not Verdict.UNSUPPORTED:
                yield cell, prediction

    def _any_value(self, name: str, chance: float | None = None) -> Any:
        plainest, *others = self._values[name]
        if plainest != getattr(PLAINEST, name):  # --only has ruled it out, so no value is the usual one
            return self._random.choice(self._values[name])
        leaves = others and self._random.random() < (chance or _CHANCE.get(name, _USUAL_CHANCE))
        return self._random.choice(others) if leaves else plainest

    def _any_workload(self) -> str:
        workload, allowed = self._any_value("workload"), self._values["workload"]
        instead = workload != allowed[0] and GRAPH in allowed and self._random.random() < _CHANCE_OF_A_GRAPH
        return str(models.draw(self._random)) if instead or workload == GRAPH else workload

    def _any_cell(self, workload: str) -> Cell:
        """Settings that exclude each other are not drawn together, or a rare strategy would hardly ever come up."""
        cell = PLAINEST.changed({**{name: self._any_value(name) for name in AXES}, "workload": workload})
        if cell.strategy is Strategy.HSDP or (cell.is_a_pipeline and self._random.random() < _CHANCE_OF_REPLICAS):
            cell = cell.changed({"world_size": max(self._values["world_size"])})
        if cell.is_a_pipeline:
            strategy = self._any_value("strategy", _CHANCE_OF_REPLICAS)
            cell = cell.changed({"framework": self._values["framework"][0], "strategy": strategy})
        elif cell.resumes:
            cell = cell.changed({name: self._any_value(name, _CHANCE_IN_A_RESUME) for name in ("framework", "loader")})
        if cell.framework is not Framework.TORCH:
            cell = cell.changed({name: self._values[name][0] for name in not_expressed_by(cell.framework)})
        for _ in range(2):  # a strategy that is put back has other foreign axes
            cell = cell.changed({name: self._values[name][0] for name in foreign_axes(cell)})
        return cell
