"""The sketches of many tensors as one record, whose values stay on disk until they are asked for.

A block in ``NAME.bin`` holds each tensor's norm, and then all their values. Its names and widths are a line of JSON
in the same file, which every block of that layout shares.
"""

from __future__ import annotations

import array
import functools
import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, Iterator, Mapping, NamedTuple

from .stored import Stored

_NORM_BYTES = 8
_VALUE_BYTES = {"float32": 4, "float64": 8}
# What one step of a few ranks is compared with. So the memory that is used does not grow with the steps.
_OPEN_BLOCKS = 32


@dataclass(frozen=True)
class _Read(Stored):
    raw: bytes = field(compare=False, repr=False)

    def load(self) -> Any:
        import numpy

        return numpy.frombuffer(self.raw, dtype=self.dtype)


class _Slot(NamedTuple):
    """``width`` is ``None`` for a name that has no tensor."""

    position: int
    start: int
    width: int | None


@functools.lru_cache(maxsize=256)
def _slots(path: str, offset: int) -> dict[str, _Slot]:
    with open(path, "rb") as file:
        file.seek(offset)
        widths = json.loads(file.readline())
    slots, position, start = {}, 0, 0
    for name, width in widths:
        slots[name] = _Slot(position, start, width)
        position += width is not None
        start += width or 0
    return slots


@functools.lru_cache(maxsize=256)
def _widths(path: str, offset: int) -> tuple[tuple[str, int], ...]:
    return tuple((name, slot.width) for name, slot in _slots(path, offset).items() if slot.width is not None)


class _Block:
    def __init__(self, path: str, offset: int, size: int, tensors: int) -> None:
        with open(path, "rb") as file:
            file.seek(offset)
            self.norms = array.array("d", file.read(tensors * _NORM_BYTES))
            self.values = file.read(size - tensors * _NORM_BYTES)
        self.asked: dict[str, Stored | None] = {}


_open_block = functools.lru_cache(maxsize=_OPEN_BLOCKS)(_Block)


@dataclass(frozen=True, eq=False)
class Sketches(Mapping[str, Any]):
    """From a name to its ``Stored`` sketch, or to ``None``. ``digest`` covers all the names and values."""

    path: str
    layout: int
    offset: int
    size: int
    tensors: int
    dtype: str
    digest: str
    finite: bool

    def __len__(self) -> int:
        return len(_slots(self.path, self.layout))

    def __iter__(self) -> Iterator[str]:
        return iter(_slots(self.path, self.layout))

    def __contains__(self, name: object) -> bool:
        return name in _slots(self.path, self.layout)

    def __getitem__(self, name: str) -> Any:
        block = _open_block(self.path, self.offset, self.size, self.tensors)
        if name not in block.asked:
            block.asked[name] = self._cut(block, _slots(self.path, self.layout)[name])
        return block.asked[name]

    @property
    def widths(self) -> tuple[tuple[str, int], ...]:
        """Of the names that have a tensor."""
        return _widths(self.path, self.layout)

    def load(self) -> Any:
        """All their values, end to end in one numpy array."""
        import numpy

        return numpy.frombuffer(_open_block(self.path, self.offset, self.size, self.tensors).values, dtype=self.dtype)

    def _cut(self, block: _Block, slot: _Slot) -> Stored | None:
        if slot.width is None:
            return None
        item = _VALUE_BYTES[self.dtype]
        raw = block.values[slot.start * item : (slot.start + slot.width) * item]
        offset = self.offset + self.tensors * _NORM_BYTES + slot.start * item
        digest = hashlib.sha256(raw).hexdigest()[:32]
        return _Read(self.path, offset, (slot.width,), self.dtype, digest, block.norms[slot.position], raw)


def present(tensors: Mapping[str, Stored | None]) -> tuple[str, ...]:
    """The names that have a tensor, found without reading any."""
    if isinstance(tensors, Sketches):
        return tuple(dict(tensors.widths))
    return tuple(name for name, tensor in tensors.items() if tensor)


def identical(tensors: list[Mapping[str, Stored | None]]) -> bool:
    """Whether their digests alone show that all hold the same finite values."""
    digests = set()
    for held in tensors:
        if not (isinstance(held, Sketches) and held.finite):
            return False
        digests.add(held.digest)
    return len(digests) == 1
