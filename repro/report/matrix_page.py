"""What the page of a matrix run shows: its headline, its bugs, the grid's cells and each cell's panel."""

from __future__ import annotations

import base64
import gzip
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.axes import spell
from ..core.outcome import Outcome, Results, Verdict
from ..core.parity import first_difference
from ..core.text import some
from ..matrix.choices import spellings_of
from . import grid, headline, summary
from .triggers import varying_axes

# Panels are much alike, so they compress well together. Opening a cell unpacks only its own bundle.
_PANELS_IN_A_BUNDLE = 500


@dataclass(frozen=True)
class Neighbour:
    """The cell at ``index`` differs from another in one setting."""

    setting: str
    index: int


@dataclass(frozen=True)
class Panel:
    """``export`` is empty if it would be refused."""

    outcome: Outcome
    fails: bool
    parameters: str
    matching_neighbours: list[Neighbour]
    rerun: str
    export: str


def _matching_neighbours(
    settings: grid.Settings, choices: Mapping[str, list[str]], matches: Mapping[tuple[str, ...], int]
) -> Iterator[Neighbour]:
    for axis, values in choices.items():
        for value in values if axis != "workload" else ():  # another model is no cure
            changed = tuple({**settings, axis: value}.values())
            if changed in matches:
                yield Neighbour(f"{axis}={value}", matches[changed])


def _panels(results: Results, settings: Sequence[grid.Settings], choices: Mapping[str, list[str]]) -> Iterator[Panel]:
    reruns = summary.rerun_words(results)
    matches = {}
    for index, outcome in enumerate(results.outcomes):
        if outcome.attempt.verdict is Verdict.MATCH:
            matches[tuple(settings[index].values())] = index
    for outcome, own in zip(results.outcomes, settings):
        fails = outcome.attempt.verdict in headline.FAILING
        neighbours = list(_matching_neighbours(own, choices, matches)) if fails else []
        exportable = not outcome.cell.has_own_workload and outcome.attempt.verdict is not Verdict.UNSUPPORTED
        export = " ".join(summary.export_words(outcome.cell)) if exportable else ""
        difference = first_difference(outcome.attempt.measures)
        parameters = some(difference.parameters) if difference else ""
        yield Panel(outcome, fails, parameters, neighbours, " ".join(reruns[outcome.cell]), export)


def _packed(panels: Iterable[str]) -> str:
    """Each line once, and each panel as the numbers of its lines: gzip alone cannot look back past long tracebacks."""
    numbers: dict[str, int] = {}
    numbered = []
    for panel in panels:
        numbered.append([numbers.setdefault(line, len(numbers)) for line in panel.split("\n")])
    bundle = json.dumps({"lines": list(numbers), "panels": numbered}, separators=(",", ":"))
    return base64.b64encode(gzip.compress(bundle.encode(), mtime=0)).decode()


def _bundles(panels: Sequence[Panel], draw: Callable[[Panel], str]) -> Iterator[str]:
    for start in range(0, len(panels), _PANELS_IN_A_BUNDLE):
        yield _packed(map(draw, panels[start : start + _PANELS_IN_A_BUNDLE]))


def _grid_cell(outcome: Outcome, settings: grid.Settings, choices: Mapping[str, list[str]]) -> list[object]:
    """In the order in which matrix.js names them."""
    places = [choices[axis].index(value) for axis, value in settings.items()]
    return [outcome.cell.id, places, outcome.attempt.verdict, outcome.final.verdict, outcome.bugs, outcome.as_expected]


def _surprises(results: Results) -> dict[str, list[str]]:
    ids = defaultdict(list)
    for outcome in results.outcomes:
        if not outcome.as_expected:
            ids[outcome.surprise].append(outcome.cell.id)
    return ids


def fields(results: Results, draw: Callable[[Panel], str]) -> dict[str, Any]:
    """For matrix.html. ``draw`` turns a panel into HTML."""
    cells = [outcome.cell for outcome in results.outcomes]
    choices = {axis: spellings_of(axis, cells) for axis in varying_axes(cells)}
    settings, grid_cells = [], []
    for outcome in results.outcomes:
        settings.append({axis: spell(getattr(outcome.cell, axis)) for axis in choices})
        grid_cells.append(_grid_cell(outcome, settings[-1], choices))
    layout = grid.lay_out(settings, list(choices))
    return {
        "results": results,
        "answer": headline.answer(results),
        "closeness": headline.closeness(results),
        "totals": summary.totals(results),
        "conclusion": summary.conclusion(results),
        "surprises": _surprises(results),
        "bugs": summary.by_bug(results),
        "choices": choices,
        "data": {
            "axes": list(choices),
            "values": list(choices.values()),
            "across": layout.across,
            "down": layout.down,
            "cells": grid_cells,
            "bundleSize": _PANELS_IN_A_BUNDLE,
            "bundles": list(_bundles(list(_panels(results, settings, choices)), draw)),
        },
    }
