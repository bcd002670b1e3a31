"""Traces in, verdict out. docs/parity.md gives the reasons for the method and the bounds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Iterable, Iterator, Mapping, Sequence

import numpy

from .cell import Precision
from .outcome import Attempt, Comparison, Measure, Verdict
from .sketches import identical
from .trace import Step, Stored, Trace

# DDP rebuilds its buckets after one step, and has learnt a static graph after two. Some faults begin only then.
MINIMUM_STEPS = 3
# An all-reduce gives every rank the same bits. This leaves room for one float32 rounding.
RANK_BOUND = 1e-6
# The replay rounds as the ranks do, except in the order of a sum. Honest runs stay about 100 times below these.
REPLAY_BOUND = 1e-5
UPDATE_BOUND = 1e-5
# A resumed run repeats the very same operations, except that its first step may add up the ranks in another order.
UNBROKEN_BOUND = 1e-4
# One large batch rounds differently. Each is far below a wrong loss scale, and at least six times the honest noise,
# except for BERT under FSDP2 in bf16, whose norms and embeddings compute in bf16 too: that reaches 3.9e-2.
LARGE_BATCH_BOUND = {Precision.FP32: 2e-5, Precision.BF16: 5e-2, Precision.FP16: 1e-2}
# A hook that sends gradients as fp16 rounds each by up to 5e-4, at each of several sums.
COMPRESSED_BOUND = 5e-3
# FSDP2 adds up the bf16 gradients of a layer that runs twice in fp32, where one device rounds their sum by up to 4e-3.
# In torch 2.16 it does so for a tied weight too. A zero-bubble schedule does the opposite: it adds up some
# micro-batches in bf16, where one device does so in fp32.
REUSED_UNIT_BOUND = 1e-2

# A gradient that is truly zero (BERT's key bias) is all rounding, so its error is taken against this
# share of the whole model's gradient.
GRADIENT_FLOOR = 0.01
# Keeps one float32 rounding of every weight below UPDATE_BOUND.
WEIGHT_FLOOR = 0.02

_WORDING = {
    Comparison.RANK_GRADIENTS: "ranks hold different gradients",
    Comparison.RANK_WEIGHTS: "ranks hold different weights",
    Comparison.REPLAY: "gradients differ from one device",
    Comparison.LARGE_BATCH: "gradients differ from one large batch",
    Comparison.UPDATE: "the weight update differs from one device",
    Comparison.UNBROKEN: "gradients or weights differ from those of the run that saved",
    Comparison.SAMPLES: "the samples differ from those of the run that saved",
}

# Within a step, a difference is reported where it is nearest the cause.
_NEAREST_THE_CAUSE = (
    Comparison.RANK_GRADIENTS,
    Comparison.REPLAY,
    Comparison.LARGE_BATCH,
    Comparison.UPDATE,
    Comparison.RANK_WEIGHTS,
    Comparison.SAMPLES,
    Comparison.UNBROKEN,
)


@dataclass(frozen=True)
class _Gap:
    """A parameter's relative error, and what is wrong if a number does not say it."""

    name: str
    error: float
    wrong: str = ""


def distance(a: Stored, b: Stored) -> float:
    """The Euclidean distance. Without values it is the least that the norms allow."""
    if a.digest == b.digest:
        return 0.0
    if a.offset is None or b.offset is None:
        return abs(a.norm - b.norm)
    difference = a.load() - b.load()
    return math.sqrt(numpy.einsum("i,i->", difference, difference, dtype=numpy.float64))


def _gap(name: str, seen: Stored | None, wanted: Stored | None, divisor: float) -> _Gap:
    if (seen and not seen.finite) or (wanted and not wanted.finite):
        return _Gap(name, math.inf, "is not finite")
    if seen is None or wanted is None:
        return _Gap(name, 0.0) if seen is wanted else _Gap(name, 1.0, "has a gradient on one side only")
    if seen.shape != wanted.shape:
        return _Gap(name, math.inf, "has another shape")
    apart = distance(seen, wanted)
    return _Gap(name, apart / (divisor or max(seen.norm, wanted.norm) or apart) if apart else 0.0)


def _measure(comparison: Comparison, step: int, bound: float, gaps: Iterable[_Gap]) -> Measure:
    worst_first = sorted(gaps, key=lambda gap: -gap.error)
    names, detail = {}, ""
    for gap in worst_first:
        if gap.error > bound:
            names[gap.name] = gap
            if gap.wrong and not detail:
                detail = f"{gap.name} {gap.wrong}"
    return Measure(comparison, step, worst_first[0].error if worst_first else 0.0, bound, tuple(names), detail)


def _between_ranks(tensors: Iterable[Mapping[str, Stored | None]]) -> Iterator[_Gap]:
    """Each parameter against the first rank that holds it: the stages of a pipeline share none."""
    first: dict[str, Stored | None] = {}
    tensors = list(tensors)
    if identical(tensors):
        return
    for held in tensors:
        for name, tensor in held.items():
            yield _gap(name, tensor, first.setdefault(name, tensor), 0.0)


class _Together:
    """One optimizer step, counted from 1, on every rank."""

    def __init__(self, number: int, steps: Sequence[Step]) -> None:
        self.number, self.ranks = number, len(steps)
        self.gradients, self.before, self.after, self.skipped_on = [], [], [], []
        for rank, step in enumerate(steps):
            self.gradients.append(step.gradients)
            self.before.append(step.before)
            self.after.append(step.after)
            if step.skipped:
                self.skipped_on.append(str(rank))

    @property
    def has_a_gradient(self) -> bool:
        return any(gradient and gradient.norm for held in self.gradients for gradient in held.values())


def _steps_of(ranks: Sequence[Trace]) -> Iterator[_Together]:
    """Those that all of them took."""
    for number, steps in enumerate(zip(*(trace.steps for trace in ranks)), start=1):
        yield _Together(number, steps)


def compare_ranks(ranks: Sequence[Trace], bound: float = RANK_BOUND) -> list[Measure]:
    """Whether the ranks hold the same gradients and weights."""
    measures = []
    for step in _steps_of(ranks):
        if not step.skipped_on:
            measures.append(_measure(Comparison.RANK_GRADIENTS, step.number, bound, _between_ranks(step.gradients)))
        elif len(step.skipped_on) < step.ranks:
            detail = f"the gradient scaler skipped it only on rank {', '.join(step.skipped_on)}"
            measures.append(Measure(Comparison.RANK_GRADIENTS, step.number, math.inf, bound, detail=detail))
        weights = [*_between_ranks(step.before), *_between_ranks(step.after)]
        measures.append(_measure(Comparison.RANK_WEIGHTS, step.number, bound, weights))
    return measures


def _distinct(
    tensors: Iterable[Mapping[str, Stored | None]], names: Iterable[str]
) -> Iterator[tuple[str, Stored | None]]:
    """Each value that some rank holds, once and by name, and ``None`` for one of ``names`` that no rank does."""
    by_digest: dict[str, dict[str | None, Stored | None]] = {}
    for held in tensors:
        for name, tensor in held.items():
            by_digest.setdefault(name, {}).setdefault(tensor.digest if tensor else None, tensor)
    for name in sorted({*names, *by_digest}):
        for tensor in by_digest[name].values() if name in by_digest else [None]:
            yield name, tensor


def compare_gradients(
    ranks: Sequence[Trace], reference: Trace, comparison: Comparison = Comparison.REPLAY, bound: float = REPLAY_BOUND
) -> list[Measure]:
    """Every rank's gradients against the reference's.

    An error is divided by the reference's ``norms``, so micro-batches that cancel do not magnify it.
    Only a replay that gives them rounds exactly as the ranks do, and needs no floor.
    """
    measures = []
    for step, wanted in zip(_steps_of(ranks), reference.steps):
        if step.skipped_on:
            continue
        norms = wanted.norms or {name: gradient.norm for name, gradient in wanted.gradients.items() if gradient}
        exact = comparison is Comparison.REPLAY and wanted.norms and bound < COMPRESSED_BOUND
        floor = 0.0 if exact else GRADIENT_FLOOR * math.hypot(*norms.values())
        gaps = []
        for name, seen in _distinct(step.gradients, wanted.gradients):
            gaps.append(_gap(name, seen, wanted.gradients.get(name), max(norms.get(name, 0.0), floor)))
        measures.append(_measure(comparison, step.number, bound, gaps))
    return measures


def compare_updates(ranks: Sequence[Trace], reference: Trace, bound: float = UPDATE_BOUND) -> list[Measure]:
    """Every rank's weights around each step against the reference's, relative to the size of the update."""
    measures = []
    for step, wanted in zip(_steps_of(ranks), reference.steps):
        sizes = {}
        for name, after in wanted.after.items():
            sizes[name] = distance(wanted.before[name], after) + WEIGHT_FLOOR * after.norm
        gaps = [*_weight_gaps(step.before, wanted.before, sizes), *_weight_gaps(step.after, wanted.after, sizes)]
        measures.append(_measure(Comparison.UPDATE, step.number, bound, gaps))
    return measures


def _weight_gaps(
    ranks: Iterable[Mapping[str, Stored]], wanted: Mapping[str, Stored], sizes: Mapping[str, float]
) -> Iterator[_Gap]:
    for name, seen in _distinct(ranks, wanted):
        if seen is None or name not in wanted:
            yield _Gap(name, math.inf, "exists on one side only")
        else:
            yield _gap(name, seen, wanted[name], sizes[name])


def compare_with_unbroken(ranks: Sequence[Trace], unbroken: Sequence[Trace]) -> list[Measure]:
    """Gradients and weights against those of a run that never stopped, where one device cannot repeat them."""
    measures = []
    for step, wanted in zip(_steps_of(ranks), _steps_of(unbroken)):
        gaps = [
            *_between_ranks([wanted.gradients[0], *step.gradients]),
            *_between_ranks([wanted.after[0], *step.after]),
        ]
        measures.append(_measure(Comparison.UNBROKEN, step.number, UNBROKEN_BOUND, gaps))
    return measures


def first_difference(measures: Iterable[Measure]) -> Measure | None:
    """The earliest comparison that failed."""
    failed = [measure for measure in measures if not measure.holds]
    return min(failed, key=lambda measure: (measure.step, _NEAREST_THE_CAUSE.index(measure.comparison)), default=None)


def differs_in_samples(attempt: Attempt) -> bool:
    """Whether the first thing wrong with a resumed run is the samples that it took."""
    difference = first_difference(attempt.measures)
    return difference is not None and difference.comparison is Comparison.SAMPLES


def describe(measure: Measure) -> str:
    size = measure.detail or f"relative difference {measure.error:.2g}"
    return f"{_WORDING[measure.comparison]} from optimizer step {measure.step} ({size})"


def proves_nothing(ranks: Sequence[Trace], minimum_steps: int = MINIMUM_STEPS) -> str:
    """Why agreement between these traces and any other would mean nothing, or the empty string."""
    steps = taken = moving = 0
    for step in _steps_of(ranks):
        steps += 1
        taken += not step.skipped_on
        moving += not step.skipped_on and step.has_a_gradient
    if not steps:
        return "no optimizer step was taken"
    if not taken:
        return "the gradient scaler skipped every step"
    if not moving:
        return "all gradients are zero or missing"
    if moving < minimum_steps:
        return f"only {moving} of {steps} optimizer steps had a gradient, and a proof needs {minimum_steps}"
    return ""


def judge(
    ranks: Sequence[Trace],
    replay: Trace,
    large_batch: Trace | None = None,
    precision: Precision = Precision.FP32,
    at_least: float = 0.0,
) -> Attempt:
    """The verdict on ranks that ran to their end. ``at_least`` widens the bounds on their gradients."""
    measures = compare_ranks(ranks)
    measures += compare_gradients(ranks, replay, bound=max(REPLAY_BOUND, at_least))
    measures += compare_updates(ranks, replay)
    if large_batch is not None:
        measures += compare_gradients(
            ranks, large_batch, Comparison.LARGE_BATCH, max(LARGE_BATCH_BOUND[precision], at_least)
        )
    tight = (Comparison.RANK_GRADIENTS, Comparison.REPLAY)
    max_error = max((measure.error for measure in measures if measure.comparison in tight), default=None)

    if difference := first_difference(measures):
        verdict, reason = Verdict.MISMATCH, describe(difference)
    elif reason := _other_number_of_steps(ranks, [replay, large_batch or replay]):
        verdict = Verdict.MISMATCH
    else:
        reason = proves_nothing(ranks)
        verdict = Verdict.INCONCLUSIVE if reason else Verdict.MATCH
    return Attempt(verdict, reason, max_error, tuple(measures))


def _other_number_of_steps(ranks: Sequence[Trace], references: Sequence[Trace]) -> str:
    taken, wanted = [len(trace.steps) for trace in ranks], [len(trace.steps) for trace in references]
    if not any(taken) or len({*taken, *wanted}) == 1:
        return ""
    return f"the ranks took {', '.join(map(str, taken))} optimizer steps, and one device {min(wanted)}"
