"""A compiled run beside a second run of the same script without ``torch.compile``."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeVar

from ..core import parity
from ..core.events.backward import BackwardRan
from ..core.events.reference import CompileUsed, FirstLoss
from ..core.outcome import Comparison, Measure
from ..core.trace import Step, Trace
from .evidence import Evidence, arrange, derived
from .windows import Window

_Held = TypeVar("_Held")

_FEW_STEPS = 6  # as long as the ranks follow values
# As for a single graph: fused kernels round differently, and in 16 bits they skip most of the roundings.
_BOUND = 2e-2
_LOW_PRECISION_BOUND = 0.2


def hides_its_loss(evidence: Evidence) -> bool:
    """Whether a part of the loss cannot be read, as when its mean is inside a graph."""
    return any(backward.loss.coupled for backward in evidence.of(BackwardRan))


def steps_to_repeat(evidence: Evidence) -> int:
    """How many steps a run without the compiler needs, to show what the graphs hid. None if nothing was compiled."""
    if not evidence.steps or all(used.switched_off for used in evidence.of(CompileUsed)):
        return 0
    steps = evidence.traces[0].steps
    if hides_its_loss(evidence):
        return len(steps)
    return min(len(steps), _FEW_STEPS + sum(step.skipped for step in steps))


@derived
def uncompiled(evidence: Evidence) -> Evidence | None:
    return arrange(evidence.job.uncompiled) if evidence.job.uncompiled else None


def _by_plain_name(held: Mapping[str, _Held]) -> dict[str, _Held]:
    return {name.replace("_orig_mod.", ""): value for name, value in held.items()}


def _start(window: Window, trace: Trace) -> object:
    """All that decides the first gradient."""
    weights = {name: held.digest for name, held in _by_plain_name(window.step.before).items()}
    return weights, [first.random_state for first in trace.of(FirstLoss)]


def _fed_alike(one: BackwardRan, other: BackwardRan) -> bool:
    """A compiled function hides what it feeds to the model. The random state then has to speak for the batch."""
    return not one.feed.inputs or not other.feed.inputs or one.feed.inputs[0].digest == other.feed.inputs[0].digest


@derived
def first_gradients(evidence: Evidence) -> Measure | None:
    """The worst rank's first gradient against the uncompiled run's, if the two started alike and drew alike."""
    plain = uncompiled(evidence)
    if not plain or not plain.steps or len(plain.traces) != len(evidence.traces):
        return None
    low_precision = any(first.low_precision for first in evidence.of(FirstLoss))
    measures = []
    for rank, (window, plain_window) in enumerate(zip(evidence.steps[0], plain.steps[0])):
        if _start(window, evidence.traces[rank]) != _start(plain_window, plain.traces[rank]):
            return None
        if not window.backwards or not plain_window.backwards or window.step.skipped or plain_window.step.skipped:
            return None
        seen, wanted = window.backwards[0], plain_window.backwards[0]
        if not _fed_alike(seen, wanted):
            return None
        measures.append(_compare(seen, wanted, low_precision))
    return max(measures, key=lambda measure: measure.error)


def _compare(seen: BackwardRan, wanted: BackwardRan, low_precision: bool) -> Measure:
    # A graph gives zeros where eager mode gives no gradient.
    ours, theirs = _by_plain_name(seen.own), _by_plain_name(wanted.own)
    ours = {name: held for name, held in ours.items() if held.norm or name in theirs}
    theirs = {name: held for name, held in theirs.items() if held.norm or name in ours}
    floor = (10 if low_precision else 1) * parity.GRADIENT_FLOOR * math.hypot(*(held.norm for held in theirs.values()))
    reference = Trace((Step(theirs, norms={name: max(held.norm, floor) for name, held in theirs.items()}),))
    bound = _LOW_PRECISION_BOUND if low_precision else _BOUND
    return parity.compare_gradients([Trace((Step(ours),))], reference, Comparison.REPLAY, bound)[0]
