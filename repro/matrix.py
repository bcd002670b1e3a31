"""``matrix.yaml`` in, cells out."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from .axes import parse_axis, parse_value, plain, spell
from .cell import AXES, Cell
from .errors import BadInput, unknown
from .outcome import Shard
from .yaml_file import YamlFile

DEFAULT_SUITE = "core"
MOST_CELLS = 50_000  # in one suite, before exclusions
MOST_EXCLUSIONS = 500

Choices = Mapping[str, tuple[object, ...]]


def default_file() -> Path:
    """Beside the package in a checkout, and inside it in a wheel."""
    packaged = Path(__file__).with_name("matrix.yaml")
    return packaged if packaged.exists() else Path(__file__).parents[1] / "matrix.yaml"


def _matches(cell: Cell, choices: Choices) -> bool:
    return all(getattr(cell, axis) in values for axis, values in choices.items())


@dataclass(frozen=True)
class Suite:
    name: str
    axes: Choices
    exclusions: tuple[Choices, ...] = ()

    def cells(self, only: Sequence[str] = ()) -> list[Cell]:
        """``only`` are ``AXIS=VALUE`` filters. Values of one axis add up, and different axes narrow."""
        names = [axis for axis in AXES if axis in self.axes]
        every = (Cell().changed(dict(zip(names, v))) for v in itertools.product(*(self.axes[n] for n in names)))
        cells = [cell for cell in every if not any(_matches(cell, rule) for rule in self.exclusions)]
        if not cells:
            raise BadInput(f"suite {self.name!r} has no cells: 'exclude' drops them all. Narrow its rules.")
        wanted = _filters(only)
        chosen = [cell for cell in cells if _matches(cell, wanted)]
        if not chosen:
            held = (f"{axis}={','.join(dict.fromkeys(spell(getattr(c, axis)) for c in cells))}" for axis in wanted)
            raise BadInput(
                f"--only {' '.join(only)} selects no cells of suite {self.name!r}, which has {' '.join(held)}. "
                "Choose other values, or another --suite."
            )
        return chosen


def _filters(only: Sequence[str]) -> Choices:
    wanted: dict[str, tuple[object, ...]] = {}
    for text in only:
        name, equals, values = text.partition("=")
        try:
            axis = parse_axis(name)
            if not equals:
                raise BadInput(f"no value. Write {axis}=VALUE, such as {axis}={spell(getattr(Cell(), axis))}.")
            wanted[axis] = (*wanted.get(axis, ()), *(parse_value(axis, value) for value in values.split(",")))
        except BadInput as error:
            raise BadInput(f"--only {text}: {error}") from None
    return wanted


def _values(file: YamlFile, axis: str, key: yaml.Node, node: yaml.Node) -> tuple[object, ...]:
    values = []
    for item in file.items(node):
        if not isinstance(item, yaml.ScalarNode):
            raise file.error(item, f"{axis} takes a value or a flat list of values, such as [a, b].")
        try:
            values += [parse_value(axis, part) for part in item.value.split(",") if part.strip()]
        except BadInput as error:
            raise file.error(item, error) from None
    if not values:
        raise file.error(key, f"{axis} has no values, so it selects no cells. Give it one, or remove the line.")
    return tuple(dict.fromkeys(values))


def _suite(file: YamlFile, name: str, key: yaml.Node, node: yaml.Node) -> Suite:
    entries = file.mapping(node, f"suite {name!r}", lambda axis: parse_axis(axis, also=("exclude",)))
    rules = entries.pop("exclude", (key, None))[1]
    listed = [] if rules is None or rules.value == "" else list(file.items(rules))
    if len(listed) > MOST_EXCLUSIONS:
        raise file.error(key, f"suite {name!r} has more than the limit of {MOST_EXCLUSIONS} exclusions. Split it.")
    mappings = [entries, *(file.mapping(rule, "each rule of 'exclude'", parse_axis) for rule in listed)]
    axes, *exclusions = ({axis: _values(file, axis, *nodes) for axis, nodes in found.items()} for found in mappings)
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
    suites = {known: _suite(file, key.value, key, node) for known, (key, node) in entries.items()}
    names = [suite.name for suite in suites.values()]
    if name is None and len(suites) == 1:
        name = names[0]
    if name is None and DEFAULT_SUITE not in suites:
        raise BadInput(f"{file.path} has no suite {DEFAULT_SUITE!r}. Choose one with --suite: {', '.join(names)}.")
    if plain(name or DEFAULT_SUITE) not in suites:
        raise file.error(top["suites"][0], unknown("suite", name, names))
    return suites[plain(name or DEFAULT_SUITE)]


def shard(cells: Sequence[Cell], text: str) -> tuple[list[Cell], Shard]:
    """Part ``I/N``. Cells are dealt round, so each part gets its share of the slow ones."""
    parts = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise BadInput(f"--shard is {text!r}. Write I/N with I from 1 to N, such as 1/4.")
    index, count = int(parts[1]), int(parts[2])
    if count > len(cells):
        raise BadInput(f"--shard {text} would leave a shard with no cells: there are {len(cells)}. Use fewer shards.")
    digest = hashlib.sha256(" ".join(sorted(cell.id for cell in cells)).encode()).hexdigest()[:16]
    return list(cells[index - 1 :: count]), Shard(index, count, digest)
