"""How the gradient of each step is made up of the ranks' own: the mean, times which factor, or something else."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from ...core.outcome import Comparison, Measure
from ..evidence import Evidence, derived
from ..windows import Windows
from .agreement import agreement
from .multipliers import near
from .replay import Replay, When, dot, evenly, factor_between
from .replicas import name_in, replicas

# Unscaling and dividing by hand round the gradient again after the sync.
_BOUND_AFTER_THE_SYNC = 1e-3


@dataclass(frozen=True)
class Fit:
    """``measure`` is of the moment ``when`` the gradient first was a weighted mean, or else of the step itself.

    ``shares`` has, by position, how much of each rank's own gradient was in it then: 1 each for DDP's average.
    ``factor`` is by how much more than the plain mean reached torch's clipping or the step, and ``applied`` by how
    much more the step itself, where one number says that. It is ``edited`` if the step got no multiple of the mean.
    """

    measure: Measure
    shares: tuple[float, ...]
    when: When | None
    factor: float | None
    applied: float | None
    edited: bool

    @property
    def weighs_ranks(self) -> bool:
        return len(set(self.shares)) > 1


@dataclass(frozen=True)
class FittedStep:
    """``earlier`` are the steps on the same backward that were pooled with it."""

    windows: Windows
    earlier: tuple[Windows, ...]
    fit: Fit

    @property
    def number(self) -> int:
        return self.windows[0].number

    @property
    def fed(self) -> Windows:
        """The windows that have the backwards."""
        return self.earlier[0] if self.earlier else self.windows


@dataclass(frozen=True)
class Fits:
    """``steps`` go on until the copies diverge, or until some gradients are ``unseen``: they came from no backward."""

    steps: tuple[FittedStep, ...]
    unseen: tuple[str, ...] = ()

    @functools.cached_property
    def misfit(self) -> FittedStep | None:
        """The first step whose gradient never was a mean."""
        return next((step for step in self.steps if not step.fit.when), None)


def replay(evidence: Evidence, step: FittedStep) -> Replay:
    """Not kept, because it holds the step's gradients in memory."""
    return Replay(evidence, step.windows, step.earlier)


def _multiple(seen: Any, wanted: Any, bound: float) -> float | None:
    factor = factor_between(seen, wanted)
    rest = seen - factor * wanted
    return factor if dot(rest, rest) <= bound**2 * dot(seen, seen) else None


def _loose(replayed: Replay) -> float:
    return max(replayed.bound, _BOUND_AFTER_THE_SYNC)


def _shares_by_replica(evidence: Evidence, replayed: Replay, seen: Any) -> tuple[float, ...]:
    """A script that syncs by hand may weigh the replicas, for instance by their numbers of tokens."""
    grouped = replicas(evidence)
    own = []
    for model in replayed.models:
        own.append(replayed.add_up(lambda position, _, ranks=grouped.models[model]: float(position in ranks))[0])  # type: ignore[misc]
    found = dict(zip(replayed.models, numpy.linalg.lstsq(numpy.stack(own, 1), seen, rcond=None)[0].tolist()))
    return tuple(found.get(grouped.model_of[position], 0.0) for position in range(len(evidence.traces)))


def fit(evidence: Evidence, replayed: Replay) -> Fit:
    mean, given = replayed.add_up(evenly)[0], replayed.total(When.AT_THE_STEP)
    totals = {when: total for when in When if (total := replayed.total(when)) is not None}
    unclipped = replayed.unclipped
    for weighed, (when, total) in itertools.product((False, True), totals.items()):
        shares = (factor_between(total, mean),) * len(evidence.traces)
        if weighed and len(replayed.models) > 1:
            shares = _shares_by_replica(evidence, replayed, total)
        measure = replayed.against(total, lambda position, _, shares=shares: shares[position])  # type: ignore[misc]
        if measure.holds:
            factor, applied = (_multiple(each, mean, _loose(replayed)) for each in (unclipped, given))
            edited = _multiple(given, total, _loose(replayed)) is None
            return Fit(measure, shares, when, factor, applied, edited)
    factor = factor_between(unclipped, mean)
    measure = replayed.against(unclipped, lambda position, _: factor)
    return Fit(measure, (1.0,) * len(evidence.traces), None, None, None, edited=True)


def _rounds(evidence: Evidence) -> Iterator[Sequence[Windows]]:
    """Each step alone. But pieces add up only over all the steps that follow one backward: ZeRO takes one a group."""
    steps = evidence.steps[: agreement(evidence).steps]
    if not any(window.began.by_value for window in evidence.windows):
        yield from ([windows] for windows in steps)
        return
    rounds: list[list[Windows]] = []
    for windows in steps:
        if not rounds or any(window.backwards for window in windows):
            rounds.append([])
        rounds[-1].append(windows)
    # The watching may end within a round. And DeepSpeed drops the backwards that overflow without taking a step.
    usual = Counter(len(each[0][0].backwards) for each in rounds).most_common(1)[0][0] if rounds else 0
    for each in rounds:
        finite = all(held.finite for w in each[0] for backward in w.backwards for held in backward.own.values())
        cut_short = each is rounds[-1] and not evidence.job.finished and len(each) < len(rounds[0]) + (len(rounds) < 2)
        if finite and not cut_short and len(each[0][0].backwards) <= usual:
            yield each


@derived
def fits(evidence: Evidence) -> Fits:
    steps: list[FittedStep] = []
    for *earlier, windows in _rounds(evidence):
        replayed = None if windows[0].step.skipped else Replay(evidence, windows, earlier)
        if replayed and replayed.unseen:
            return Fits(tuple(steps), unseen=tuple(replayed.unseen))
        # A script may replace what is not finite. Then there is no mean to compare with.
        if replayed and replayed.finite and (not replayed.empty or agreement(evidence).reduced_in_the_step):
            steps.append(FittedStep(windows, tuple(earlier), fit(evidence, replayed)))
    return Fits(tuple(steps))


def factors_by_shard(replayed: Replay) -> tuple[float, float] | None:
    """The least and the greatest, if each rank has multiplied its part of the mean by a number of its own."""
    shards, mean = replayed.shards(), replayed.add_up(evenly)[0]
    if len(shards) < 2:
        return None
    matrix = numpy.stack(shards, 1)
    inverses = numpy.linalg.lstsq(matrix, mean, rcond=None)[0]
    fitting = inverses.min() > 0 and _multiple(matrix @ inverses, mean, _loose(replayed))
    unequal = fitting and inverses.max() > (1 + 2 * _loose(replayed)) * inverses.min()
    return (1 / inverses.max(), 1 / inverses.min()) if unequal else None


def factors_by_micro_batch(replayed: Replay, step: FittedStep) -> list[float] | None:
    """If the step's gradient is made up of its micro-batches', each times a number of its own."""
    count = len(step.fed[0].backwards)
    if count < 2 or any(
        window.micro_batches != window.backwards or len(window.backwards) != count for window in step.fed
    ):
        return None
    parts = []
    for same in zip(*(window.backwards for window in step.fed)):
        parts.append(replayed.add_up(lambda _, backward, same=same: float(backward in same))[0])  # type: ignore[misc]
    matrix = numpy.stack(parts, 1)
    factors = numpy.linalg.lstsq(matrix, replayed.unclipped, rcond=None)[0]
    return factors.tolist() if _multiple(matrix @ factors, replayed.unclipped, _loose(replayed)) else None


def odd_factor(replayed: Replay) -> tuple[tuple[str, ...], float, Measure] | None:
    """If each parameter has the mean times one of two factors: those with the rarer, and its ratio to the other."""
    columns, given, mean = replayed.columns, replayed.total(When.AT_THE_STEP), replayed.add_up(evenly)[0]
    norms, factors = columns.norms(mean), {}
    for position in numpy.flatnonzero(norms > _loose(replayed) * norms.max()).tolist():
        factor = _multiple(columns.part(given, position), columns.part(mean, position), _loose(replayed))
        if not factor:
            return None
        factors[name_in(columns.names[position])] = factor
    ones = [factor for factor in factors.values() if near(factor, 1)]
    usual = ones[0] if ones else statistics.median_low(factors.values())
    odd = {name: factor for name, factor in factors.items() if not near(factor, usual)}
    if not odd or not all(near(factor, max(odd.values())) for factor in odd.values()):
        return None
    return tuple(odd), max(odd.values()) / usual, replayed.against(given, lambda *_: usual, Comparison.LARGE_BATCH)
