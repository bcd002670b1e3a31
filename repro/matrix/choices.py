"""Some values for each of some axes: a suite, an exclusion, a filter, or a bug's trigger."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ..core.axes import spell
from ..core.cell import AXES, Cell, axis_named
from ..core.errors import BadInput

Choices = Mapping[str, Collection[object]]


def admits(choices: Choices, cell: Cell) -> bool:
    return all(getattr(cell, axis) in values for axis, values in choices.items())


def parse_filters(only: Sequence[str]) -> Choices:
    """From the words of ``--only``."""
    wanted: dict[str, list[object]] = {}
    for text in only:
        name, equals, values = text.partition("=")
        try:
            axis = axis_named(name)
            if not equals:
                raise BadInput(f"no value. Write {axis}=VALUE, such as {axis}={spell(AXES[axis].default)}.")
            for value in values.split(","):
                wanted.setdefault(axis, []).append(AXES[axis].parse(value.strip()))
        except BadInput as error:
            raise BadInput(f"--only {text}: {error}") from None
    return wanted


def one_cell(only: Sequence[str]) -> Cell:
    """From the words of ``--only``. Other axes take their defaults."""
    settings = {}
    for axis, values in parse_filters(only).items():
        if len(set(values)) > 1:
            raise BadInput(f"--only gives {axis} several values, and this command takes one cell. Choose one.")
        (settings[axis],) = set(values)
    return Cell().changed(settings)


def values_of(axis: str, cells: Iterable[Cell]) -> list[Any]:
    """Each value once, in the order of the cells."""
    return list(dict.fromkeys(getattr(cell, axis) for cell in cells))


def spellings_of(axis: str, cells: Iterable[Cell]) -> list[str]:
    return list(map(spell, values_of(axis, cells)))
