"""How far the tensors of one launch are from those of the other."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy

from ....core.stored import Stored

# A checkpoint holds the very bits. This allows for the rounding of the sketch, and of weights that are swapped for an
# evaluation and back.
RESTORED = 1e-6

Tensors = Mapping[str, Stored | None]


@dataclass(frozen=True)
class Difference:
    """The ``names`` that are over the bound, worst first, and the worst ``error`` of all."""

    names: tuple[str, ...]
    error: float

    def __bool__(self) -> bool:
        return bool(self.names)


def _distance(one: Stored | None, other: Stored | None) -> float:
    if not one or not other:
        present = one or other
        return present.norm if present else 0.0
    if one.digest == other.digest:
        return 0.0
    if one.shape != other.shape:
        return math.inf
    first, second = one.load().astype(float), other.load().astype(float)
    if not (one.finite and other.finite):  # an overflow that the scaler skips, or a mask
        return 0.0 if one.finite == other.finite else math.inf
    return float(numpy.linalg.norm(first - second))


def error(expected: Stored | None, found: Stored | None) -> float:
    """Relative to the larger. A tensor that is missing counts as zero."""
    distance = _distance(expected, found)
    size = max((tensor.norm for tensor in (expected, found) if tensor and tensor.finite), default=0.0)
    return min(distance / size, 2.0) if size else float(bool(distance))


def are_alike(expected: Tensors, found: Tensors) -> bool:
    """Whether they can be of the same model."""
    return set(expected) == set(found) or _shapes(expected) == _shapes(found)


def _shapes(tensors: Tensors) -> list[tuple[int, ...] | None]:
    return [tensor.shape if tensor else None for tensor in tensors.values()]


def renamed(expected: Tensors, found: Tensors) -> dict[str, str]:
    """From the names in ``found`` to those in ``expected``: by position, if a wrapper has changed them."""
    by_position = set(expected) != set(found) and len(expected) == len(found)
    return dict(zip(found, expected if by_position else found))


def compare(expected: Tensors, found: Tensors, bound: float = RESTORED) -> Difference:
    """Tensor by tensor."""
    errors = {name: error(expected.get(name), found.get(name)) for name in dict.fromkeys([*expected, *found])}
    over = sorted((name for name in errors if errors[name] > bound), key=lambda name: -errors[name])
    return Difference(tuple(over), max(errors.values(), default=0.0))


def total_distance(expected: Tensors, found: Tensors) -> float:
    """Of all tensors as one vector."""
    return math.hypot(*(_distance(expected.get(new), found[old]) for old, new in renamed(expected, found).items()))


def total_norm(tensors: Tensors) -> float:
    return math.hypot(*(tensor.norm for tensor in tensors.values() if tensor and tensor.finite))
