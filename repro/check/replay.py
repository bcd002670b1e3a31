"""Compares the synced gradient with what one process adds up from the same micro-batches."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from ..core import parity
from ..core.events.backward import BackwardRan
from ..core.outcome import Comparison, Measure
from ..core.sketches import identical, present
from ..core.stored import InMemory as InMemory
from ..core.trace import Step, Stored, Trace
from .columns import Columns
from .evidence import agree
from .windows import Window, Windows

# Ten times the matrix's bound, because a sketch rounds once more and a user's model is larger.
BOUND = 1e-4
# For 16-bit parameters and compressing communication hooks, which round each sum.
COARSE_BOUND = 3e-2
# Unscaling and dividing by hand round the gradient again after the sync.
_SLACK_AFTER_THE_SYNC = 10

_Scaled = tuple[Mapping[str, Stored], float]  # a rank's gradients, and the scaler's factor in them
Weighing = Callable[[int, BackwardRan], float]  # given a rank and one of its micro-batches


@dataclass(frozen=True)
class Fit:
    """``shares`` is how much of each rank's own gradient is in the synced one: 1 each for DDP's average.

    ``factor`` is the constant by which the gradient is multiplied between the backwards and the step (or its
    clipping), where one constant describes that.
    """

    measure: Measure
    shares: tuple[float, ...]
    factor: float | None

    @property
    def weighs_ranks(self) -> bool:
        return len(set(self.shares)) > 1


def evenly(rank: int, backward: BackwardRan) -> float:
    return 1.0


def _only(wanted: int) -> Weighing:
    return lambda rank, backward: float(rank == wanted)


def _dot(a: Any, b: Any) -> float:
    return float(numpy.einsum("i,i->", a, b))  # not BLAS, whose threads cost more than they save here


def _factor(seen: Any, wanted: Any) -> float:
    size = _dot(wanted, wanted)
    return _dot(seen, wanted) / size if size else 1.0


def _before_clipping(window: Window) -> _Scaled | None:
    for clip in window.clips:
        if window.last and clip.after == window.last.number and clip.gradients:
            return clip.gradients, clip.scale
    return None


def _after_last_backward(window: Window) -> _Scaled | None:
    return (window.last.after, window.last.scale) if window.last else None


def _common(columns: Columns, ranks: Sequence[_Scaled | None]) -> Any:
    """These gradients, unscaled, if every rank holds the same ones. Otherwise ``None``."""
    tensors = [held[0] for held in ranks if held]
    if not ranks[0] or len(tensors) < len(ranks) or not set(present(tensors[0])).issuperset(columns.names):
        return None
    if not identical(list(tensors)) and not agree({name: held.get(name) for name in columns.names} for held in tensors):
        return None
    return columns.row(tensors[0]) / ranks[0][1]


def factor_of_first_sync(windows: Windows) -> float | None:
    """By how much the step's first backward leaves more than the mean of the ranks' own, if one number says that."""
    firsts = [window.backwards[0] for window in windows if window.backwards and not window.backwards[0].carried]
    if len(firsts) < len(windows):
        return None
    columns = Columns.of(firsts[0].after, ())
    seen = _common(columns, [(first.after, 1.0) for first in firsts])
    if seen is None:
        return None
    mean = numpy.mean([columns.row(first.own, only=frozenset(first.own)) for first in firsts], axis=0)
    factor = _factor(seen, mean)
    return factor if numpy.linalg.norm(seen - factor * mean) <= COARSE_BOUND * numpy.linalg.norm(seen) else None


class Replay:
    """One optimizer step, on ranks that agree. ``unseen`` are parameters whose gradient came from no backward."""

    def __init__(self, windows: Windows, left_out: Collection[str], coarse: bool) -> None:
        self._windows = windows
        self._bound = COARSE_BOUND if coarse or windows[0].began.coarse else BOUND
        self._columns = columns = Columns.of(windows[0].step.gradients, left_out)
        reached: set[str] = set()
        for window in windows:
            for _, names in window.sources.parts:
                reached |= names
        applied = columns.row(windows[0].step.gradients)
        moving = [name for name, norm in zip(columns.names, columns.norms(applied).tolist()) if norm]
        self.unseen = [name for name in moving if name not in reached]
        self.empty = not moving
        unclipped = _common(columns, list(map(_before_clipping, windows)))
        self._final = applied if unclipped is None else unclipped
        # DDP has synced by the end of the backward. What the script then does to all ranks alike is its own affair.
        synced = _common(columns, list(map(_after_last_backward, windows)))
        self._synced = self._final if synced is None else synced

    def against(self, weighing: Weighing, comparison: Comparison) -> Measure:
        """The synced gradient against one process that gives each micro-batch this weight."""
        columns, (total, norms) = self._columns, self._add_up(weighing)
        norms = numpy.maximum(norms, parity.GRADIENT_FLOOR * math.hypot(*norms.tolist()))
        with numpy.errstate(all="ignore"):
            errors = columns.norms(self._synced - total) / numpy.maximum(norms, numpy.finfo(float).tiny)
        seen, wanted, divisors = {}, {}, {}
        # The worst parameter, and those beyond the bound, are all that a measure tells of.
        for position in numpy.flatnonzero(~(errors <= self._bound) | (errors == errors.max(initial=0.0))).tolist():
            name = columns.names[position]
            seen[name] = InMemory.of(columns.part(self._synced, position))
            wanted[name], divisors[name] = InMemory.of(columns.part(total, position)), float(norms[position])
        reference = Trace((Step(wanted, norms=divisors),))
        measure = parity.compare_gradients([Trace((Step(seen),))], reference, comparison, self._bound)[0]
        return dataclasses.replace(measure, step=self._windows[0].number)

    def fit(self) -> Fit:
        mean = self._add_up(evenly)[0]
        shares = (_factor(self._synced, mean),) * len(self._windows)
        measure = self.against(lambda rank, backward: shares[rank], Comparison.REPLAY)
        if not measure.holds and numpy.isfinite(mean).all():
            weighed = self._fit_each_rank()
            return weighed if weighed.measure.holds else Fit(measure, shares, None)
        factor = _factor(self._final, mean)
        rest = self._final - factor * mean
        fits = _dot(rest, rest) <= (_SLACK_AFTER_THE_SYNC * self._bound) ** 2 * _dot(self._final, self._final)
        return Fit(measure, shares, factor if fits else None)

    def _fit_each_rank(self) -> Fit:
        """A script that syncs by hand may weigh the ranks, for instance by their numbers of tokens."""
        own = [self._add_up(_only(rank))[0] for rank in range(len(self._windows))]
        shares = tuple(map(float, numpy.linalg.lstsq(numpy.stack(own, 1), self._synced, rcond=None)[0]))
        return Fit(self.against(lambda rank, backward: shares[rank], Comparison.REPLAY), shares, None)

    def _add_up(self, weighing: Weighing) -> tuple[Any, Any]:
        """The mean over ranks of the weighted micro-batches, and for each parameter the sum of their norms.

        An error is taken against those, so parts that cancel do not magnify it.
        """
        total, norms = numpy.zeros_like(self._synced), numpy.zeros(len(self._columns.names))
        for rank, window in enumerate(self._windows):
            for backward, names in window.sources.parts:
                share = weighing(rank, backward) / backward.scale / len(self._windows)
                if share:
                    part = share * self._columns.row(backward.own, only=names)
                    total += part
                    norms += self._columns.norms(part)
        return total, norms
