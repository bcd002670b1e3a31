"""One self-contained page, from the JSON fields of a matrix run or a check."""

from __future__ import annotations

import base64
import hashlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from ..axes import spell
from ..cell import Cell
from ..outcome import Environment, Outcome, Results, Verdict
from ..text import printable
from . import plot, summary
from .document import failure_from, from_document, measure_from
from .triggers import varying_axes

_TEMPLATES = Path(__file__).with_name("templates")
# Each verdict has its own sign, so that nothing rests on colour.
SIGNS = {
    Verdict.MATCH: "✓",
    Verdict.MISMATCH: "≠",
    Verdict.CRASH: "✕",
    Verdict.HANG: "H",
    Verdict.INCONCLUSIVE: "?",
    Verdict.UNSUPPORTED: "·",
}
_MOST_COLUMNS = 18
# The axes that most often decide a verdict go across, where a pattern is easiest to see.
_ACROSS = ("static_graph", "accumulate_grad_batches", "optimization", "checkpointing", "find_unused_parameters")


@dataclass(frozen=True)
class Grid:
    """``rows`` maps the values of the ``down`` axes to a result's index, or ``None``, for each column."""

    across: list[str]
    down: list[str]
    columns: list[tuple[str, ...]]
    rows: dict[tuple[str, ...], list[int | None]]


def _values(cell: Cell, axes: Sequence[str]) -> tuple[str, ...]:
    return tuple(spell(getattr(cell, axis)) for axis in axes)


def _grid(outcomes: Sequence[Outcome], choices: Mapping[str, list[str]]) -> Grid:
    across: list[str] = []

    def ordered(axes: Sequence[str]) -> list[tuple[str, ...]]:
        found = {_values(outcome.cell, axes) for outcome in outcomes}
        return sorted(found, key=lambda values: [choices[axis].index(v) for axis, v in zip(axes, values)])

    for axis in _ACROSS:
        if axis in choices and len(ordered([*across, axis])) <= _MOST_COLUMNS:
            across.append(axis)
    down = [axis for axis in reversed(list(choices)) if axis not in across]
    down.sort(key=lambda axis: (axis not in ("framework", "workload"), axis not in _ACROSS))
    places = {(_values(o.cell, down), _values(o.cell, across)): index for index, o in enumerate(outcomes)}
    columns = ordered(across)
    return Grid(across, down, columns, {row: [places.get((row, c)) for c in columns] for row in ordered(down)})


def _matrix(results: Results) -> dict[str, Any]:
    cells = [outcome.cell for outcome in results.outcomes]
    choices = {axis: list(dict.fromkeys(spell(getattr(c, axis)) for c in cells)) for axis in varying_axes(cells)}
    commands = summary.rerun_words(results)
    return {
        "results": results,
        "stack": summary.stack(results.environment),
        "totals": summary.totals(results),
        "conclusion": summary.conclusion(results),
        "bugs": summary.by_bug(results),
        "choices": choices,
        "grid": _grid(results.outcomes, choices),
        "settings": [dict(zip(choices, _values(cell, list(choices)))) for cell in cells],
        "commands": [" ".join(commands[cell]) for cell in cells],
    }


def _check(document: Mapping[str, Any]) -> dict[str, Any]:
    stack = document.get("environment") or {}
    known = {name: value for name, value in stack.items() if name in Environment.__dataclass_fields__}
    return {
        "check": {"not_checked": [], "verified_fix": None, "reason": "", "steps": None, **document},
        "verdict": Verdict(document["verdict"]),
        "command": shlex.join(document.get("command", ())),
        "stack": summary.stack(Environment(**known)) if known.get("torch") else "",
        "measures": [measure_from(fields) for fields in document.get("measures", ())],
        "failures": [failure_from(fields) for fields in document.get("failures", ())],
    }


def page(document: Mapping[str, Any]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    script, style = ((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("page.js", "page.css"))
    templates.globals.update(
        signs=SIGNS,
        plot=plot,
        script=Markup(script),
        style=Markup(style),
        # The page's policy lets only this script run, and lets nothing be fetched.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    if "findings" in document:
        return templates.get_template("check.html").render(_check(document))
    return templates.get_template("matrix.html").render(_matrix(from_document(document)))
