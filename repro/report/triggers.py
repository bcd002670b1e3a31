"""Works out, from results alone, the fewest settings that bring a bug on."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from ..core.axes import spell
from ..core.cell import AXES, Cell, Optimization
from ..core.outcome import Outcome, Verdict
from ..matrix.choices import admits, values_of

Rule = dict[str, set[Any]]  # each axis has one of these values


def varying_axes(cells: Iterable[Cell]) -> list[str]:
    cells = list(cells)
    return [axis for axis in AXES if len(values_of(axis, cells)) > 1]


def _covered(rule: Rule, cells: Sequence[Cell]) -> list[Cell]:
    return [cell for cell in cells if admits(rule, cell)]


def _widened(seed: Cell, axes: Sequence[str], failing: Sequence[Cell], passing: Sequence[Cell]) -> Rule:
    """The seed's values of these axes, and every further value that lets in only failing cells."""
    rule = {axis: {getattr(seed, axis)} for axis in axes}
    for axis in axes:
        rest = dict(rule)
        del rest[axis]
        fails = set(values_of(axis, _covered(rest, failing)))
        passes = set(values_of(axis, _covered(rest, passing)))
        rule[axis] |= fails - passes
    return rule


def _fewest_axes(seed: Cell, passing: Sequence[Cell], axes: Sequence[str]) -> list[tuple[str, ...]]:
    """A rule keeps a passing cell out by naming an axis on which that cell differs from the seed."""
    differences = set()
    for cell in passing:
        if differing := frozenset(axis for axis in axes if getattr(cell, axis) != getattr(seed, axis)):
            differences.add(differing)
    enough = []
    for size in range(len(axes) + 1):
        for chosen in itertools.combinations(axes, size):
            if not any(map(set(chosen).isdisjoint, differences)):
                enough.append(chosen)
        if enough:
            break
    return enough


def _best(candidates: Sequence[Rule], uncovered: Sequence[Cell]) -> Rule:
    """Where a suite ties a setting to the workload or the strategy, that is the likelier cause."""
    return max(candidates, key=lambda rule: (len(_covered(rule, uncovered)), "workload" in rule, "strategy" in rule))


def _without_redundant(rules: list[Rule], failing: Sequence[Cell]) -> list[Rule]:
    for rule in list(rules):
        others = [other for other in rules if other is not rule]
        uncovered = set(failing)
        for other in others:
            uncovered.difference_update(_covered(other, failing))
        if not uncovered:
            rules = others
    return rules


def smallest_rules(failing: Sequence[Cell], passing: Sequence[Cell]) -> list[Rule]:
    """Rules that together cover every failing cell and no passing one, each on as few axes as can be."""
    axes = varying_axes([*failing, *passing])
    rules = []
    uncovered = list(failing)
    while uncovered:
        seed = uncovered[0]
        candidates = []
        for chosen in _fewest_axes(seed, passing, axes):
            candidates.append(_widened(seed, chosen, failing, passing))
        rule = _best(candidates, uncovered)
        rules.append(rule)
        uncovered = [cell for cell in uncovered if not admits(rule, cell)]
    return _without_redundant(rules, failing)


def _phrase(axis: str, values: set[Any], ran: Sequence[Cell]) -> str:
    ordered = sorted(values)
    if isinstance(ordered[0], bool):
        return axis if ordered[0] else f"{axis} off"
    if values == {Optimization.AUTOMATIC, Optimization.MANUAL_NO_SYNC}:
        return "no_sync (automatic or manual_no_sync)"
    largest_tried = sorted(values_of(axis, ran))[-len(ordered) :]
    if isinstance(ordered[0], int) and len(ordered) > 1 and ordered == largest_tried:
        return f"{axis} of {ordered[0]} or more"
    return f"{axis}={' or '.join(map(spell, ordered))}"


def _constant_settings(ran: Sequence[Cell], named: set[str]) -> list[str]:
    """A setting that was never at its default may be a part of the trigger too."""
    phrases = []
    for axis in AXES:
        values = set(values_of(axis, ran))
        if getattr(Cell(), axis) not in values and axis not in named:
            phrases.append(_phrase(axis, values, ran))
    return phrases


def trigger(bug: str, outcomes: Sequence[Outcome]) -> str:
    """The settings that tell the cells which have the bug from the others that ran."""
    failing, passing = [], []
    for outcome in outcomes:
        if outcome.attempt.verdict in (Verdict.UNSUPPORTED, Verdict.INCONCLUSIVE):
            continue
        if bug in outcome.bugs:
            failing.append(outcome.cell)
        else:
            passing.append(outcome.cell)
    if not passing:
        return "not narrowed down, as every cell that ran has it"
    ran = failing + passing
    alternatives = []
    named: set[str] = set()
    for rule in smallest_rules(failing, passing):
        alternatives.append(" + ".join(_phrase(axis, values, ran) for axis, values in rule.items()))
        named.update(rule)
    words = "; or ".join(alternatives)
    constant = _constant_settings(ran, named)
    return f"{words} (every cell has {' and '.join(constant)})" if constant else words
