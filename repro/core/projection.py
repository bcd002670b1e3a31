"""A cell's gradients in a few numbers, which a results file keeps so that another stack can be compared with it.

docs/parity.md gives the method. Files of different releases meet here, so the way that ``project`` maps a tensor must
never change, and it uses no library's random numbers.
"""

from __future__ import annotations

import base64
import hashlib
import math
import struct
from dataclasses import dataclass
from typing import Mapping

from .stored import Stored

# Enough to give a distance within a factor of two. A prime, so that the rows of a matrix do not line up with it.
_NUMBERS = 13
_STORED = struct.Struct(f"<{_NUMBERS}f")
# Weights or batches that are this close are the same ones, rounded differently: about ten roundings of float32.
_SAME_INPUT = 1e-6


def project(tensors: Mapping[str, Stored]) -> str:
    """Each element is added to one of the numbers, with a sign that follows from the tensor's name. As base64."""
    import numpy  # only here: the catalogue and the fixes do without it

    total = numpy.zeros(_NUMBERS)
    for name, tensor in tensors.items():
        values = tensor.load()
        rows = numpy.zeros(_NUMBERS * math.ceil(values.size / _NUMBERS))
        rows[: values.size] = values
        coins = hashlib.shake_128(ascii(name).encode()).digest(math.ceil(rows.size / 8))
        signs = 1.0 - 2.0 * numpy.unpackbits(numpy.frombuffer(coins, numpy.uint8), count=rows.size)
        total += (rows * signs).reshape(-1, _NUMBERS).sum(axis=0)
    return base64.b64encode(total.astype("<f4").tobytes()).decode()


def _numbers(projected: str | None) -> tuple[float, ...]:
    """A missing gradient counts as zero."""
    return (0.0,) * _NUMBERS if projected is None else _STORED.unpack(base64.b64decode(projected))


def _relative_distance(*pairs: tuple[str | None, str | None]) -> float:
    """Of all the first ones together from all the second ones."""
    old: list[float] = []
    new: list[float] = []
    for was, now in pairs:
        old += _numbers(was)
        new += _numbers(now)
    apart = math.dist(old, new)
    return apart and apart / max(math.hypot(*old), math.hypot(*new))


@dataclass(frozen=True)
class ProjectedStep:
    """What went into an optimizer step, counted from 1, and the gradients that came of it."""

    step: int
    weights: str
    batches: str
    gradients: Mapping[str, str]

    def __post_init__(self) -> None:
        for projected in (self.weights, self.batches, *self.gradients.values()):
            if len(base64.b64decode(projected, validate=True)) != _STORED.size:
                raise ValueError(f"a projection does not have {_NUMBERS} numbers")


@dataclass(frozen=True)
class Projection:
    """``tolerances`` say how far rounding alone may move each parameter's gradient.

    A step that the gradient scaler skipped, or whose gradients are not finite, is left out.
    """

    steps: tuple[ProjectedStep, ...]
    tolerances: Mapping[str, float]


@dataclass(frozen=True)
class Drift:
    """``parameters`` moved by more than rounding, the worst first. ``error`` is their joint relative difference."""

    step: int
    error: float
    parameters: tuple[str, ...]

    def __str__(self) -> str:
        return f"relative difference {self.error:.2g} at optimizer step {self.step}"


@dataclass(frozen=True)
class NotCompared:
    reason: str


def _other_input(old: ProjectedStep, new: ProjectedStep) -> str:
    """Written so that a distance that is not finite counts as another input."""
    distances = {"weights": _relative_distance((old.weights, new.weights))}
    distances["batches"] = _relative_distance((old.batches, new.batches))
    return " and ".join(name for name, distance in distances.items() if not distance <= _SAME_INPUT)


def find_drift(old: Projection, new: Projection) -> Drift | NotCompared | None:
    """The first drift, or ``None`` if the gradients agree.

    Adam magnifies rounding, so the weights of two sound runs may part. The steps from there on are left out.
    """
    compared, theirs = False, {step.step: step for step in new.steps}
    for was in old.steps:
        if not (now := theirs.get(was.step)):
            continue
        other = _other_input(was, now)
        if other == "weights" and compared:
            break
        if other:
            return NotCompared(f"the two runs began from other {other}")
        compared, moved = True, {}
        for name in {**was.gradients, **now.gradients}:
            pair = was.gradients.get(name), now.gradients.get(name)
            if math.dist(*map(_numbers, pair)) > max(old.tolerances.get(name, 0.0), new.tolerances.get(name, 0.0)):
                moved[name] = pair
        if moved:
            worst_first = sorted(moved, key=lambda name: -_relative_distance(moved[name]))
            return Drift(was.step, _relative_distance(*moved.values()), tuple(worst_first))
    return None if compared else NotCompared("there is no step whose numbers both runs could keep")
