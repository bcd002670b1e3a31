"""Adds up the ranks' own gradients of one step as one process would, and compares that with what the ranks hold.

Both sides are totals over the job. Of the tensors that are copies one counts, and all shards are added. The pieces of
FSDP1 and ZeRO have no counterpart by name, so they are pooled, and take part as one parameter.
"""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy

from ...core import parity
from ...core.events.backward import BackwardRan, GradientDropped
from ...core.events.model import CommHookRegistered
from ...core.events.sharding import Sliced, StandsFor
from ...core.outcome import Comparison, Measure
from ...core.sketches import identical, present
from ...core.stored import InMemory
from ...core.trace import Stored
from ..evidence import Evidence, agree, derived
from ..wholes import Whole
from ..windows import Window, Windows
from .agreement import agreement, exempt
from .columns import Columns
from .replicas import name_in, replicas, unreadable

# Ten times the matrix's bound, because a sketch rounds once more and a user's model is larger.
BOUND = 1e-4
# For 16-bit parameters and compressing communication hooks, which round each sum.
LOW_PRECISION_BOUND = 3e-2
# Flat shards may have been reduced in 16 bits, and nothing shows it.
_POOL_BOUND = 1e-2
POOL = "the flat shards"

Weighing = Callable[[int, BackwardRan], float]  # given a rank's position and one of its micro-batches
_norm = operator.attrgetter("norm")
_Tensors = Mapping[str, Stored | None]


class When(Enum):
    """The moments at which the ranks' gradients were read."""

    AFTER_THE_BACKWARD = auto()
    BEFORE_CLIPPING = auto()
    AT_THE_STEP = auto()


@dataclass(frozen=True)
class _Held:
    """A rank's gradients at one moment, which still have a scaler's factor ``scale``."""

    position: int
    by_name: _Tensors
    by_value: Mapping[str, Stored]
    scale: float = 1.0


def _held(window: Window, when: When) -> _Held | None:
    last = window.last
    if when is When.AT_THE_STEP:
        return _Held(window.position, window.step.gradients, window.began.by_value)
    if when is When.AFTER_THE_BACKWARD:
        return _Held(window.position, last.after, last.after_by_value, last.scale) if last else None
    for clip in window.clips:
        if last and clip.after == last.number and clip.gradients is not None:
            return _Held(window.position, clip.gradients, clip.by_value, clip.scale)
    return None


def evenly(position: int, backward: BackwardRan) -> float:
    return 1.0


def dot(a: Any, b: Any) -> float:
    return float(numpy.einsum("i,i->", a, b))  # not BLAS, whose threads cost more than they save here


def factor_between(seen: Any, wanted: Any) -> float:
    size = dot(wanted, wanted)
    return dot(seen, wanted) / size if size else 1.0


@derived
def _compresses(evidence: Evidence) -> bool:
    return bool(evidence.of(CommHookRegistered))


@derived
def _pieces_of(evidence: Evidence) -> dict[str, tuple[str, ...]]:
    """Where it is known. Another optimizer's layers may get a gradient too, as a GAN's critic does."""
    return {each.parameter: each.pieces for each in evidence.of(StandsFor) if each.pieces}


@derived
def _repeated_work_counts_once(evidence: Evidence) -> bool:
    """Ranks of one model may compute a layer alike. Then each has its whole gradient, and no share of it.

    Not so if the backward of every collective adds the ranks' gradients up, as those of ``torch.distributed.nn`` do.
    """
    return bool(evidence.of(GradientDropped) or evidence.of(Sliced))


def factor_of_first_sync(windows: Windows) -> float | None:
    """By how much the step's first backward leaves more than the mean of the ranks' own, if one number says that."""
    firsts = [window.backwards[0] for window in windows if window.backwards and not window.backwards[0].carried]
    if len(firsts) < len(windows) or not agree(first.after for first in firsts):
        return None
    columns = Columns.of([firsts[0].after])
    seen, mean = columns.row(firsts[0].after), numpy.mean([columns.row(first.own) for first in firsts], axis=0)
    factor = factor_between(seen, mean)
    return factor if numpy.linalg.norm(seen - factor * mean) <= LOW_PRECISION_BOUND * numpy.linalg.norm(seen) else None


class Replay:
    """One step, with the ``earlier`` ones that followed the same backward. ``unseen`` gradients came from none."""

    def __init__(self, evidence: Evidence, windows: Windows, earlier: Sequence[Windows] = ()) -> None:
        self._evidence, self._grouped = evidence, replicas(evidence)
        self._windows, self._earlier = windows, [window for step in earlier for window in step]
        self._left_out = exempt(evidence) | unreadable(evidence) | set(agreement(evidence).reduced_in_the_step)
        self._pooled = any(window.began.by_value for window in (*windows, *self._earlier))
        self.models = sorted({self._grouped.model_of[window.position] for window in windows})
        low_precision = _compresses(evidence) or any(window.began.low_precision for window in windows)
        self.bound = LOW_PRECISION_BOUND if low_precision else _POOL_BOUND if self._pooled else BOUND
        named = [self._renamed(window.position, window.step.gradients) for window in (*windows, *self._earlier)]
        pool = {POOL: InMemory.of(numpy.zeros(len(self._any_piece.load())))} if self._pooled else {}
        self.columns = Columns.of([*named, pool], self._left_out)
        self._norms: dict[int, Any] = {}
        self._totals: dict[When, Any] = {}
        self._parts = list(self._own_parts())
        reached = {POOL}.union(*(names for _, _, _, names in self._parts))
        given = self.total(When.AT_THE_STEP)
        norms = [] if given is None else self.columns.norms(given).tolist()
        self.unseen = [name_in(name) for name, norm in zip(self.columns.names, norms) if norm and name not in reached]
        self.empty = not any(norms)
        self.finite = all(numpy.isfinite(row).all() for _, _, row, _ in self._parts)

    @property
    def _any_piece(self) -> Stored:
        return next(piece for window in (*self._windows, *self._earlier) for piece in window.began.by_value.values())

    def _renamed(self, position: int, tensors: _Tensors) -> _Tensors:
        """Weights that are tied across stages take one name."""
        if not self._grouped.pipeline:
            return tensors
        return {self._grouped.column(position, name): tensors[name] for name in tensors}

    # What the ranks hold

    def total(self, when: When) -> Any:
        """Unscaled. ``None`` if it was not read then, or if copies differ, as they do before a sync by hand."""
        if when not in self._totals:
            self._totals[when] = self._total(when)
        return self._totals[when]

    @property
    def unclipped(self) -> Any:
        """The total that reached torch's clipping, or else the step."""
        before = self.total(When.BEFORE_CLIPPING)
        return self.total(When.AT_THE_STEP) if before is None else before

    def _total(self, when: When) -> Any:
        windows = (*self._windows, *self._earlier) if when is When.AT_THE_STEP else self._windows
        ranks = list(filter(None, (_held(window, when) for window in windows)))
        if len(ranks) < len(windows):
            return None
        if not self._grouped.split and not self._pooled and identical([held.by_name for held in ranks]):
            ranks = ranks[:1]
            total, found = self.columns.row(ranks[0].by_name) / ranks[0].scale, set(present(ranks[0].by_name))
        else:
            copies: dict[str, Stored] = {}
            total, found = sum(self._pieces_by_rank(ranks)), {POOL for held in ranks if held.by_value}
            for held in ranks:
                firsts = {}
                for name in set(present(held.by_name)) - self._left_out:
                    label, tensor = self._grouped.label(held.position, name), held.by_name[name]
                    assert tensor
                    if label not in copies:
                        copies[label] = firsts[self._grouped.column(held.position, name)] = tensor
                    elif copies[label].digest != tensor.digest and not agree([{"": copies[label]}, {"": tensor}]):
                        return None
                total = total + self.columns.row(firsts) / held.scale
                found.update(firsts)
        return total if found.issuperset(self.columns.names) else None

    def _pieces_by_rank(self, ranks: Iterable[_Held]) -> Iterable[Any]:
        """A piece that several ranks hold alike, as the replicas of HSDP do, counts once."""
        counted: list[Stored] = []  # in order of their norms. A GPU adds in any order, so digests do not tell.
        for held in ranks:
            pool = 0.0
            for piece in held.by_value.values():
                margin = BOUND * piece.norm
                low, high = (bisect.bisect(counted, piece.norm + side * margin, key=_norm) for side in (-1, 1))
                if piece.norm and all(parity.distance(piece, other) > margin for other in counted[low:high]):
                    bisect.insort(counted, piece, key=_norm)
                    pool = pool + piece.load().astype(float)
            yield self.columns.row({POOL: InMemory.of(pool / held.scale)} if numpy.ndim(pool) else {})

    def shards(self) -> list[Any]:
        """For each rank, what its optimizer got and no rank before it."""
        ranks = [held for window in (*self._windows, *self._earlier) if (held := _held(window, When.AT_THE_STEP))]
        rows: dict[int, Any] = {}
        counted: set[tuple[str, str]] = set()
        for held, pool in zip(ranks, self._pieces_by_rank(ranks)):
            tensors = held.by_name.own if isinstance(held.by_name, Whole) else held.by_name
            tensors = self._renamed(held.position, tensors)
            fresh = {name: each for name, each in tensors.items() if each and (name, each.digest) not in counted}
            counted.update((name, each.digest) for name, each in fresh.items())
            rows[held.position] = rows.get(held.position, 0.0) + pool + self.columns.row(fresh)
        return [row for row in rows.values() if row.any()]

    # What one process would have

    def _own_parts(self) -> Iterable[tuple[int, BackwardRan, Any, Collection[str]]]:
        """For each micro-batch: the rank's position, the backward, its unscaled gradient, and the names in that."""
        counted: dict[tuple[int, str, str], int] = {}

        def once(position: int, backward: BackwardRan, names: Collection[str]) -> Collection[str]:
            model = self._grouped.model_of[position]
            if len(self._grouped.models[model]) == 1 or not _repeated_work_counts_once(self._evidence):
                return names
            keys = {name: (model, name, backward.own[name].digest) for name in names}
            return [name for name in names if counted.setdefault(keys[name], position) == position]

        for window in self._windows:
            position = window.position
            for backward, names in window.sources.parts:
                kept = once(position, backward, names)
                if self._grouped.pipeline:
                    own = self._renamed(position, {name: backward.own[name] for name in kept})
                    yield position, backward, self.columns.row(own) / backward.scale, own.keys()
                else:
                    only = None if len(kept) == len(backward.own) else frozenset(kept)
                    yield position, backward, self.columns.row(backward.own, only) / backward.scale, names
        if not self._pooled:
            return
        stepping = {name for window in (*self._earlier, *self._windows) for name in window.began.pieces}
        elsewhere = {name for name, pieces in _pieces_of(self._evidence).items() if stepping.isdisjoint(pieces)}
        elsewhere.update(self.columns.names)
        for window in (*self._earlier, *self._windows):
            for backward in window.backwards:
                pooled = [name for name in backward.own_by_value if name not in elsewhere]
                values = [backward.own_by_value[name].load() for name in once(window.position, backward, pooled)]
                if values:
                    row = self.columns.row({POOL: InMemory.of(numpy.sum(values, axis=0, dtype=float))})
                    yield window.position, backward, row / backward.scale, ()

    def add_up(self, weighing: Weighing) -> tuple[Any, Any]:
        """The mean over replicas of the weighted micro-batches, and for each parameter the sum of their norms.

        An error is taken against those, so parts that cancel do not magnify it.
        """
        total, norms = self.columns.row({}), numpy.zeros(len(self.columns.names))
        for number, (position, backward, row, _) in enumerate(self._parts):
            share = weighing(position, backward) / len(self.models)
            if share:
                if number not in self._norms:
                    self._norms[number] = self.columns.norms(row)
                total += share * row
                norms += abs(share) * self._norms[number]
        return total, norms

    def against(self, seen: Any, weighing: Weighing, comparison: Comparison = Comparison.REPLAY) -> Measure:
        """A total of the ranks, against one process that gives each micro-batch this weight."""
        total, norms = self.add_up(weighing)
        norms = numpy.maximum(norms, parity.GRADIENT_FLOOR * math.hypot(*norms.tolist()))
        with numpy.errstate(all="ignore"):
            errors = numpy.nan_to_num(self.columns.norms(seen - total) / norms, nan=0.0, posinf=1.0)
        beyond = [self.columns.names[position] for position in numpy.argsort(-errors)[: (errors > self.bound).sum()]]
        error = float(errors.max(initial=0.0))
        return Measure(
            comparison, self._windows[0].number, error, self.bound, tuple(dict.fromkeys(map(name_in, beyond)))
        )
