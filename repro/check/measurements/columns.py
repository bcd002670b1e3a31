"""The sketches of many parameters laid end to end, so that a step costs a few calls of numpy however many they are."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy

from ...core.sketches import Sketches
from ...core.trace import Stored

_Widths = tuple[tuple[str, int], ...]


@functools.lru_cache(maxsize=32)
def _owners(widths: _Widths) -> Any:
    """For each column, the position of its parameter."""
    return numpy.repeat(numpy.arange(len(widths)), [width for _, width in widths])


@functools.lru_cache(maxsize=32)
def _origins(held: _Widths, wanted: _Widths) -> Any:
    """For each wanted column, the one that holds it. For those of a missing name, the one past the end."""
    spans, end = {}, 0
    for name, width in held:
        spans[name, width] = numpy.arange(end, end + width)
        end += width
    parts = [spans.get(column, numpy.full(column[1], end)) for column in wanted]
    return numpy.concatenate([numpy.zeros(0, int), *parts])


def _in_a_row(tensors: Mapping[str, Stored | None]) -> tuple[_Widths, Any]:
    if isinstance(tensors, Sketches):
        return tensors.widths, tensors.load()
    loaded = {name: tensor.load().ravel() for name, tensor in tensors.items() if tensor}
    widths = tuple((name, len(values)) for name, values in loaded.items())
    return widths, numpy.concatenate([numpy.zeros(0), *loaded.values()])


@dataclass(frozen=True)
class Columns:
    widths: _Widths

    @classmethod
    def of(cls, by_rank: Iterable[Mapping[str, Stored | None]], left_out: Collection[str] = ()) -> Columns:
        """For all that any of them has."""
        layouts = dict.fromkeys(each.widths if isinstance(each, Sketches) else _in_a_row(each)[0] for each in by_rank)
        columns = dict.fromkeys(column for layout in layouts for column in layout)
        return cls(tuple(column for column in columns if column[0] not in left_out))

    @functools.cached_property
    def names(self) -> list[str]:
        return [name for name, _ in self.widths]

    @functools.cached_property
    def _owner(self) -> Any:
        return _owners(self.widths)

    def row(self, tensors: Mapping[str, Stored | None], only: Collection[str] | None = None) -> Any:
        """In float64, with zeros for a parameter that is missing, or is not among ``only``."""
        widths, values = _in_a_row(tensors)
        row = numpy.append(values, 0.0).astype(float, copy=False)[_origins(widths, self.widths)]
        if only is not None:
            row[~self.among(only)[self._owner]] = 0.0
        return row

    def among(self, names: Collection[str]) -> Any:
        """For each parameter, whether it is."""
        return numpy.array([name in names for name in self.names], bool)

    def norms(self, row: Any) -> Any:
        """Of each parameter's part."""
        return numpy.sqrt(numpy.bincount(self._owner, row * row, len(self.widths)))

    def part(self, row: Any, position: int) -> Any:
        start, end = numpy.searchsorted(self._owner, (position, position + 1))
        return row[start:end]
