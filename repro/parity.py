"""Traces in, verdict out. docs/parity.md gives the reasons for the method and the bounds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy

from .cell import Precision
from .outcome import Attempt, Comparison, Measure, Verdict
from .trace import Step, Stored, Trace

MINIMUM_STEPS = 3
RANK_BOUND = 1e-6
REPLAY_BOUND = 1e-5
UPDATE_BOUND = 1e-5
LARGE_BATCH_BOUND = {Precision.FP32: 2e-5, Precision.BF16: 5e-2, Precision.FP16: 1e-2}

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
}

_Error = tuple[str, float, str]  # parameter, relative error, and what is wrong if a number does not say it


def distance(a: Stored, b: Stored) -> float:
    """The Euclidean distance. Without values it is the least that the norms allow."""
    if a.digest == b.digest:
        return 0.0
    if a.offset is None or b.offset is None:
        return abs(a.norm - b.norm)
    difference = a.load() - b.load()
    return math.sqrt(numpy.einsum("i,i->", difference, difference, dtype=numpy.float64))


def _error(name: str, seen: Stored | None, wanted: Stored | None, divisor: float) -> _Error:
    if any(tensor and not tensor.finite for tensor in (seen, wanted)):
        return name, math.inf, "is not finite"
    if seen is None or wanted is None:
        return (name, 0.0, "") if seen is wanted else (name, 1.0, "has a gradient on one side only")
    if seen.shape != wanted.shape:
        return name, math.inf, "has another shape"
    gap = distance(seen, wanted)
    return name, gap / (divisor or max(seen.norm, wanted.norm) or gap) if gap else 0.0, ""


def _measure(comparison: Comparison, step: int, bound: float, errors: Iterable[_Error]) -> Measure:
    ranked = sorted(errors, key=lambda error: -error[1])
    over = [error for error in ranked if error[1] > bound]
    detail = next((f"{name} {wrong}" for name, _, wrong in over if wrong), "")
    names = tuple(dict.fromkeys(name for name, _, _ in over))
    return Measure(comparison, step, ranked[0][1] if ranked else 0.0, bound, names, detail)


def _between_ranks(tensors: Sequence[Mapping[str, Stored | None]]) -> Iterator[_Error]:
    """Each parameter against the first rank that holds it: the stages of a pipeline share none."""
    first: dict[str, Stored | None] = {}
    for held in tensors:
        for name, tensor in held.items():
            yield _error(name, tensor, first.setdefault(name, tensor), 0.0)


def _aligned(traces: Sequence[Trace]) -> Iterator[tuple[int, tuple[Step, ...]]]:
    return enumerate(zip(*(trace.steps for trace in traces)), start=1)


def compare_ranks(ranks: Sequence[Trace], bound: float = RANK_BOUND) -> list[Measure]:
    """Whether the ranks hold the same gradients and weights, over the steps that all of them took."""
    measures = []
    for number, steps in _aligned(ranks):
        skipping = [str(rank) for rank, step in enumerate(steps) if step.skipped]
        if not skipping:
            errors = _between_ranks([step.gradients for step in steps])
            measures.append(_measure(Comparison.RANK_GRADIENTS, number, bound, errors))
        elif len(skipping) < len(steps):
            detail = f"the gradient scaler skipped it only on rank {', '.join(skipping)}"
            measures.append(Measure(Comparison.RANK_GRADIENTS, number, math.inf, bound, detail=detail))
        weights = [*_between_ranks([s.before for s in steps]), *_between_ranks([s.after for s in steps])]
        measures.append(_measure(Comparison.RANK_WEIGHTS, number, bound, weights))
    return measures


def _held(tensors: Iterable[Mapping[str, Stored | None]], names: Iterable[str]) -> set[tuple[str, Stored | None]]:
    """Each distinct value that some rank holds, and ``None`` for a name that no rank does."""
    distinct = {(name, t and t.digest): t for held in reversed(list(tensors)) for name, t in held.items()}
    missing = set(names) - {name for name, _ in distinct}
    return {(name, tensor) for (name, _), tensor in distinct.items()} | {(name, None) for name in missing}


def _by_name(held: Iterable[tuple[str, Stored | None]]) -> list[tuple[str, Stored | None]]:
    return sorted(held, key=lambda pair: pair[0])


def compare_gradients(
    ranks: Sequence[Trace], reference: Trace, comparison: Comparison = Comparison.REPLAY, bound: float = REPLAY_BOUND
) -> list[Measure]:
    """Every rank's gradients against the reference's.

    An error is divided by the reference's ``norms``, so micro-batches that cancel do not magnify it.
    Only a replay that gives them rounds exactly as the ranks do, and needs no floor.
    """
    measures = []
    for number, (wanted, *steps) in _aligned([reference, *ranks]):
        if any(step.skipped for step in steps):
            continue
        norms = wanted.norms or {name: g.norm for name, g in wanted.gradients.items() if g}
        exact = comparison is Comparison.REPLAY and wanted.norms
        floor = 0.0 if exact else GRADIENT_FLOOR * math.hypot(*norms.values())
        errors = (
            _error(name, seen, wanted.gradients.get(name), max(norms.get(name, 0.0), floor))
            for name, seen in _by_name(_held((step.gradients for step in steps), wanted.gradients))
        )
        measures.append(_measure(comparison, number, bound, errors))
    return measures


def compare_updates(ranks: Sequence[Trace], reference: Trace, bound: float = UPDATE_BOUND) -> list[Measure]:
    """Every rank's weights around each step against the reference's, relative to the size of the update."""
    measures = []
    for number, (wanted, *steps) in _aligned([reference, *ranks]):
        errors = []
        sizes = {n: distance(wanted.before[n], w) + WEIGHT_FLOOR * w.norm for n, w in wanted.after.items()}
        for weights, seen in ((wanted.before, [s.before for s in steps]), (wanted.after, [s.after for s in steps])):
            for name, tensor in _by_name(_held(seen, weights)):
                if tensor is None or name not in weights:
                    errors.append((name, math.inf, "exists on one side only"))
                else:
                    errors.append(_error(name, tensor, weights[name], sizes[name]))
        measures.append(_measure(Comparison.UPDATE, number, bound, errors))
    return measures


def first_difference(measures: Iterable[Measure]) -> Measure | None:
    """The earliest comparison that failed; within a step, the one nearest the cause."""
    order = list(Comparison)
    order.append(order.pop(order.index(Comparison.RANK_WEIGHTS)))
    failed = (measure for measure in measures if not measure.holds)
    return min(failed, key=lambda measure: (measure.step, order.index(measure.comparison)), default=None)


def describe(measure: Measure) -> str:
    size = measure.detail or f"relative difference {measure.error:.2g}"
    return f"{_WORDING[measure.comparison]} from optimizer step {measure.step} ({size})"


def proves_nothing(ranks: Sequence[Trace], minimum_steps: int = MINIMUM_STEPS) -> str:
    """Why agreement between these traces and any other would mean nothing, or the empty string."""
    steps = [steps for _, steps in _aligned(ranks)]
    taken = [same for same in steps if not any(step.skipped for step in same)]
    moving = [same for same in taken if any(g and g.norm for step in same for g in step.gradients.values())]
    if not steps:
        return "no optimizer step was taken"
    if not taken:
        return "the gradient scaler skipped every step"
    if not moving:
        return "all gradients are zero or missing"
    if len(moving) < minimum_steps:
        return f"only {len(moving)} of {len(steps)} optimizer steps had a gradient, and a proof needs {minimum_steps}"
    return ""


def judge(
    ranks: Sequence[Trace], replay: Trace, large_batch: Trace | None = None, precision: Precision = Precision.FP32
) -> Attempt:
    """The verdict on ranks that ran to their end."""
    measures = [*compare_ranks(ranks), *compare_gradients(ranks, replay), *compare_updates(ranks, replay)]
    if large_batch is not None:
        measures += compare_gradients(ranks, large_batch, Comparison.LARGE_BATCH, LARGE_BATCH_BOUND[precision])
    tight = (Comparison.RANK_GRADIENTS, Comparison.REPLAY)
    max_error = max((measure.error for measure in measures if measure.comparison in tight), default=None)

    counts = [len(trace.steps) for trace in ranks]
    wanted = {len(trace.steps) for trace in (replay, large_batch) if trace is not None}
    difference = first_difference(measures)
    if difference:
        verdict, reason = Verdict.MISMATCH, describe(difference)
    elif any(counts) and len({*counts, *wanted}) > 1:
        taken = ", ".join(map(str, counts))
        verdict, reason = Verdict.MISMATCH, f"the ranks took {taken} optimizer steps, and one device {min(wanted)}"
    else:
        reason = proves_nothing(ranks)
        verdict = Verdict.INCONCLUSIVE if reason else Verdict.MATCH
    return Attempt(verdict, reason, max_error, tuple(measures))
