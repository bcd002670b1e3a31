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


def project(name: str, tensor: Stored) -> str:
    """Each element is added to one of the numbers, with a sign that follows from ``name``. As base64."""
    import numpy  # only here: the catalogue and the fixes do without it

    values = tensor.load()
    rows = numpy.zeros(_NUMBERS * math.ceil(values.size / _NUMBERS))
    rows[: values.size] = values
    coins = hashlib.shake_128(ascii(name).encode()).digest(math.ceil(rows.size / 8))
    signs = 1.0 - 2.0 * numpy.unpackbits(numpy.frombuffer(coins, numpy.uint8), count=rows.size)
    return base64.b64encode((rows * signs).reshape(-1, _NUMBERS).sum(axis=0).astype("<f4").tobytes()).decode()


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
    """The batches of an optimizer step, counted from 1, and the gradients that they give at the first weights."""

    step: int
    batches: str
    gradients: Mapping[str, str]


@dataclass(frozen=True)
class Projection:
    """``tolerances`` say how far rounding alone may move each gradient. A step whose gradients overflow is left out."""

    weights: str
    steps: tuple[ProjectedStep, ...]
    tolerances: Mapping[str, float]

    def __post_init__(self) -> None:
        projected = [self.weights]
        for step in self.steps:
            projected += [step.batches, *step.gradients.values()]
        if any(len(base64.b64decode(each, validate=True)) != _STORED.size for each in projected):
            raise ValueError(f"a projection does not have {_NUMBERS} numbers")


@dataclass(frozen=True)
class Drift:
    """``parameters`` moved by more than rounding, the worst first. ``error`` is their joint relative difference."""

    step: int
    error: float
    parameters: tuple[str, ...]

    def __str__(self) -> str:
        return f"relative difference {self.error:.2g} on the batches of step {self.step}"


@dataclass(frozen=True)
class NotCompared:
    reason: str


@dataclass(frozen=True)
class Agreement:
    """A change of all gradients by less than the share ``within`` would have passed for rounding."""

    within: float


def _same_input(old: str, new: str) -> bool:
    return _relative_distance((old, new)) <= _SAME_INPUT


def compare_projections(old: Projection, new: Projection) -> Drift | NotCompared | Agreement:
    """A drift is that of the first step which has one."""
    if not _same_input(old.weights, new.weights):
        return NotCompared(
            "the two runs began from other weights, or name them otherwise. Have the factory load them from a file"
        )
    if [step.step for step in old.steps] != [step.step for step in new.steps]:
        return NotCompared("the gradients of some steps are not finite in one run only")
    if not all(_same_input(was.batches, now.batches) for was, now in zip(old.steps, new.steps)):
        return NotCompared("the two runs began from other batches. Every field of a batch counts, also an unused one")
    within = math.inf
    for was, now in zip(old.steps, new.steps):
        moved = {}
        for name in {**was.gradients, **now.gradients}:
            pair = was.gradients.get(name), now.gradients.get(name)
            tolerance = max(old.tolerances.get(name, 0.0), new.tolerances.get(name, 0.0))
            if not math.dist(*map(_numbers, pair)) <= tolerance:
                moved[name] = pair
            elif size := math.hypot(*_numbers(pair[0])):
                within = min(within, tolerance / size)
        if moved:
            worst_first = sorted(moved, key=lambda name: -_relative_distance(moved[name]))
            return Drift(was.step, _relative_distance(*moved.values()), tuple(worst_first))
    return Agreement(within) if math.isfinite(within) else NotCompared("all gradients are zero at the first weights")
