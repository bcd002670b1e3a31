"""Works out, from results alone, the fewest settings that bring a bug on."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from ..axes import spell
from ..cell import AXES, Cell, Optimization
from ..outcome import Outcome, Verdict

Rule = dict[str, set[Any]]  # each axis has one of these values


def varying_axes(cells: Iterable[Cell]) -> list[str]:
    cells = list(cells)
    return [axis for axis in AXES if len({getattr(cell, axis) for cell in cells}) > 1]


def _covers(rule: Rule, cell: Cell) -> bool:
    return all(getattr(cell, axis) in values for axis, values in rule.items())


def _widened(rule: Rule, failing: Sequence[Cell], passing: Sequence[Cell]) -> Rule:
    for axis in rule:
        rest = {other: values for other, values in rule.items() if other != axis}
        fails, passes = ({getattr(cell, axis) for cell in cells if _covers(rest, cell)} for cells in (failing, passing))
        rule[axis] |= fails - passes
    return rule


def smallest_rules(failing: Sequence[Cell], passing: Sequence[Cell]) -> list[Rule]:
    """Rules that together cover every failing cell and no passing one, each on as few axes as can be."""
    axes = varying_axes([*failing, *passing])
    rules: list[Rule] = []
    left = list(failing)
    while left:
        seed = left[0]
        # A rule keeps a passing cell out by naming an axis on which that cell differs from the seed.
        apart = {frozenset(a for a in axes if getattr(cell, a) != getattr(seed, a)) for cell in passing} - {frozenset()}
        for size in range(len(axes) + 1):
            enough = [s for s in itertools.combinations(axes, size) if all(not d.isdisjoint(s) for d in apart)]
            if enough:
                break
        candidates = [_widened({axis: {getattr(seed, axis)} for axis in s}, failing, passing) for s in enough]
        # Where a suite ties a setting to the workload, the workload is the likelier cause.
        rules.append(max(candidates, key=lambda rule: (sum(_covers(rule, cell) for cell in left), "workload" in rule)))
        left = [cell for cell in left if not _covers(rules[-1], cell)]
    for rule in list(rules):
        others = [other for other in rules if other is not rule]
        if all(any(_covers(other, cell) for other in others) for cell in failing):
            rules = others
    return rules


def _phrase(axis: str, values: set[Any], tried: set[Any]) -> str:
    ordered = sorted(values)
    if isinstance(ordered[0], bool):
        return axis if ordered[0] else f"{axis} off"
    if values == {Optimization.AUTOMATIC, Optimization.MANUAL_NO_SYNC}:
        return "no_sync (automatic or manual_no_sync)"
    if isinstance(ordered[0], int) and len(values) > 1 and values == {v for v in tried if v >= ordered[0]}:
        return f"{axis} of {ordered[0]} or more"
    return f"{axis}={' or '.join(map(spell, ordered))}"


def trigger(bug: str, outcomes: Sequence[Outcome]) -> str:
    """The settings that tell the cells which showed the bug from the others that ran."""
    ran = [o for o in outcomes if o.attempt.verdict not in (Verdict.UNSUPPORTED, Verdict.INCONCLUSIVE)]
    failing, passing = ([o.cell for o in ran if (o.bug == bug) is struck] for struck in (True, False))
    if not passing:
        return "not narrowed down, as every cell that ran has it"
    tried = {axis: {getattr(outcome.cell, axis) for outcome in ran} for axis in AXES}
    rules = smallest_rules(failing, passing)
    words = "; or ".join(" + ".join(_phrase(axis, values, tried[axis]) for axis, values in r.items()) for r in rules)
    # A setting that never varied may be a part of the trigger too.
    fixed = [_phrase(a, v, v) for a, v in tried.items() if len(v) == 1 and getattr(Cell(), a) not in v]
    return f"{words} (every cell has {' and '.join(fixed)})" if fixed else words
