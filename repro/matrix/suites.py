"""``matrix.yaml`` in, cells out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from ..core.axes import plain
from ..core.cell import AXES, Cell, axis_named
from ..core.errors import BadInput, unknown
from ..core.graph import is_a_graph
from .choices import Choices, admits, parse_filters, spellings_of
from .yaml_file import Entry, YamlFile

DEFAULT_SUITE = "core"
MOST_CELLS = 50_000  # in one suite, before exclusions. That is hours of work, so more is likelier a slip
MOST_EXCLUSIONS = 500  # each is tried on every cell


def default_file() -> Path:
    """Beside the package in a checkout, and inside it in a wheel."""
    packaged = Path(__file__).with_name("matrix.yaml")
    return packaged if packaged.exists() else Path(__file__).parents[2] / "matrix.yaml"


@dataclass(frozen=True)
class Suite:
    name: str
    axes: Choices
    exclusions: tuple[Choices, ...] = ()

    def cells(self, only: Sequence[str] = ()) -> list[Cell]:
        """``only`` are ``AXIS=VALUE`` filters. Values of one axis add up, and different axes narrow.

        No suite can be expected to list a model that a hunt has found. So with a graph, ``only`` replaces the suite's
        own values and exclusions of the axes that it names.
        """
        wanted = parse_filters(only)
        if any(is_a_graph(str(workload)) for workload in wanted.get("workload", ())):
            return self._with(wanted).cells()
        cells = self._not_excluded()
        if not cells:
            raise BadInput(f"suite {self.name!r} has no cells: 'exclude' drops them all. Narrow its rules.")
        chosen = [cell for cell in cells if admits(wanted, cell)]
        if not chosen:
            held = " ".join(f"{axis}={','.join(spellings_of(axis, cells))}" for axis in wanted)
            raise BadInput(
                f"--only {' '.join(only)} selects no cells of suite {self.name!r}, which has {held}. "
                "Choose other values or another --suite. For your own model or settings, write a suite and give it to "
                "--matrix (docs/matrix.md#your-own-model)."
            )
        return chosen

    def _with(self, values: Choices) -> Suite:
        once = {axis: tuple(dict.fromkeys(each)) for axis, each in values.items()}
        return Suite(
            self.name, {**self.axes, **once}, tuple(rule for rule in self.exclusions if not rule.keys() & once)
        )

    def _not_excluded(self) -> list[Cell]:
        """In the order of the axes' own list, however the file has them."""
        axes = {axis: self.axes[axis] for axis in AXES if axis in self.axes}
        cells = []
        for values in itertools.product(*axes.values()):
            cell = Cell().changed(dict(zip(axes, values)))
            if not any(admits(rule, cell) for rule in self.exclusions):
                cells.append(cell)
        return cells


def _values(file: YamlFile, axis: str, key: yaml.Node, node: yaml.Node) -> tuple[object, ...]:
    values = []
    for item in file.items(node):
        if not isinstance(item, yaml.ScalarNode):
            raise file.error(item, f"{axis} takes a value or a flat list of values, such as [a, b].")
        try:
            for part in item.value.split(","):
                if part.strip():
                    values.append(AXES[axis].parse(part.strip()))
        except BadInput as error:
            raise file.error(item, error) from None
    if not values:
        raise file.error(key, f"{axis} has no values, so it selects no cells. Give it one, or remove the line.")
    return tuple(dict.fromkeys(values))


def _choices(file: YamlFile, entries: Mapping[str, Entry]) -> Choices:
    return {axis: _values(file, axis, key, node) for axis, (key, node) in entries.items()}


def _suite(file: YamlFile, name: str, key: yaml.Node, node: yaml.Node) -> Suite:
    entries = file.mapping(node, f"suite {name!r}", lambda axis: axis_named(axis, also=("exclude",)))
    rules = entries.pop("exclude", (key, None))[1]
    listed = [] if rules is None or rules.value == "" else list(file.items(rules))
    if len(listed) > MOST_EXCLUSIONS:
        raise file.error(key, f"suite {name!r} has more than the limit of {MOST_EXCLUSIONS} exclusions. Split it.")
    axes = _choices(file, entries)
    exclusions = []
    for rule in listed:
        exclusions.append(_choices(file, file.mapping(rule, "each rule of 'exclude'", axis_named)))
    count = math.prod(map(len, axes.values()))
    if count > MOST_CELLS:
        raise file.error(key, f"suite {name!r} has {count} cells, above the limit of {MOST_CELLS}. Split it.")
    return Suite(name, axes, tuple(exclusions))


def _top_level_key(key: str) -> str:
    if plain(key) != "suites" and not key.startswith(("x-", ".")):
        raise BadInput(f"{unknown('key', key, ['suites'])} A key that only holds anchors must start with 'x-'.")
    return plain(key)


def load_suite(path: Path | None = None, name: str | None = None) -> Suite:
    """Without a name: ``core``, or the only suite of the file. Every suite in the file must be valid."""
    file = YamlFile(path or default_file())
    top = file.mapping(file.root, "the file", _top_level_key) if file.root else {}
    if "suites" not in top or not top["suites"][1].value:
        raise BadInput(f"{file.path}:1: no suites. The file needs 'suites:', and under it a name with its axes.")
    entries = file.mapping(top["suites"][1], "'suites'", plain)
    suites, names = {}, []
    for known, (key, node) in entries.items():
        suites[known] = _suite(file, key.value, key, node)
        names.append(key.value)
    if name is None and len(suites) == 1:
        name = names[0]
    if name is None and DEFAULT_SUITE not in suites:
        raise BadInput(f"{file.path} has no suite {DEFAULT_SUITE!r}. Choose one with --suite: {', '.join(names)}.")
    if plain(name or DEFAULT_SUITE) not in suites:
        raise file.error(top["suites"][0], unknown("suite", name, names))
    return suites[plain(name or DEFAULT_SUITE)]
