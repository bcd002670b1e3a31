"""What came of dealing one global batch to the ranks in another way (see ``probes.redeal``)."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy

from ...core.events.experiments import Deal, LayerOutput, RedealBegan, Redealt
from ...core.events.model import CommHookRegistered
from ..evidence import Evidence, arrange, derived
from .replay import LOW_PRECISION_BOUND

# A sound job in float32 stays below 1e-5. Unequal weights of samples give 1e-2 and more.
_BOUND = 1e-3
# Shuffling within the ranks shows the noise. A difference counts above the first multiple of it.
_CLEAR_OF_NOISE = 10
_WITHIN_NOISE = 3


@dataclass(frozen=True)
class Dealt:
    """``error`` is the relative change of the gradient. ``layer`` is the first whose outputs changed, if any did."""

    error: float
    bound: float
    layer: LayerOutput | None = None

    @property
    def holds(self) -> bool:
        return self.error <= self.bound


def _gradient(evidence: Evidence, deal: Deal) -> dict[Any, Any]:
    """Added up over the ranks, which leaves out nothing, whichever of them holds what."""
    total: dict[Any, Any] = defaultdict(float)
    for trace in evidence.traces:
        for number, step in enumerate(step for step in trace.of(Redealt) if step.deal is deal):
            for name, held in step.gradients.items():
                if held:
                    total[number, name, held.shape] += held.load().astype(float)
    return total


def _change(one: dict[Any, Any], other: dict[Any, Any]) -> float:
    apart = math.hypot(*(numpy.linalg.norm(one.get(key, 0.0) - other.get(key, 0.0)) for key in {*one, *other}))
    size = math.hypot(*map(numpy.linalg.norm, one.values()))
    return apart / size if size else math.nan


def _first_layer_to_change(evidence: Evidence, bound: float) -> LayerOutput | None:
    by_deal = []
    for deal in (Deal.SHUFFLED_WITHIN_RANKS, Deal.ACROSS_RANKS):
        ranks = [[each for s in trace.of(Redealt) if s.deal is deal for each in s.layers] for trace in evidence.traces]
        by_deal.append(list(zip(*ranks)))
    for before, after in zip(*by_deal):
        if len({layer.kind for layer in (*before, *after)}) > 1:  # the ranks run different layers
            return None
        # Other padding gives other sums, and says nothing of a sample.
        same_size = sum(layer.elements for layer in before) == sum(layer.elements for layer in after)
        old, new = (sum(layer.squares for layer in layers) for layers in (before, after))
        if same_size and not math.isclose(old, new, rel_tol=bound / _CLEAR_OF_NOISE):
            return before[0]
    return None


def is_complete(evidence: Evidence) -> bool:
    return all(any(step.deal is Deal.ACROSS_RANKS for step in trace.of(Redealt)) for trace in evidence.traces)


@derived
def dealt_again(evidence: Evidence) -> Dealt | str:
    """Or why that shows nothing."""
    if evidence.job.redealt:
        evidence = arrange(evidence.job.redealt)
    began = evidence.of(RedealBegan)
    if not began or len(began) < len(evidence.traces):
        return "that takes a DataLoader over a dataset with indices, and batches of two samples or more"
    if len({each.dataset for each in began}) > 1:
        return "the ranks hold different datasets"
    if not is_complete(evidence):
        return "the script did not go on for the further steps that this takes"
    as_it_was, shuffled, across = (_gradient(evidence, deal) for deal in Deal)
    noise, error = _change(as_it_was, shuffled), _change(shuffled, across)
    low_precision = any(step.low_precision for step in evidence.of(Redealt)) or evidence.of(CommHookRegistered)
    bound = (
        LOW_PRECISION_BOUND
        if low_precision or any(window.began.low_precision for window in evidence.windows)
        else _BOUND
    )
    if error > max(bound, _CLEAR_OF_NOISE * noise):
        return Dealt(error, bound, _first_layer_to_change(evidence, bound))
    if error <= max(bound, _WITHIN_NOISE * noise) and noise <= bound:
        return Dealt(error, max(bound, _WITHIN_NOISE * noise))
    return "the gradient also changes with the order of a rank's samples, or from step to step"
