"""What an optimizer that is not torch's made of the shards, and what it made of whole tensors in one process."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy

from ...core import parity
from ...core.events.reference import SteppedAlone
from ...core.events.sharding import ShardsUpdated
from ...core.trace import Step
from ..evidence import Evidence, derived
from ..windows import Window
from .fits import fits
from .handover import compare

# Optimizers such as Muon compute in 16 bits whatever the weights have.
BOUND = 3e-2
# Of a weight's norm. An update is read as a difference of two float32 records, whose rounding drowns a smaller one.
_SMALLEST_UPDATE = 3e-5
# An optimizer that takes signs turns a relative difference d of the gradient into about the root of d.
_SAME_GRADIENT = 1e-5


@dataclass(frozen=True)
class Update:
    """``error`` is over all that the step moved, and ``parameters`` are those beyond the bound.

    It is ``rounded`` if 16 bits may explain an error: one process had slightly other gradients, or another rate.
    """

    number: int
    optimizer: str
    error: float
    parameters: tuple[str, ...]
    rounded: bool


def _moved(step: Step, name: str) -> Any:
    return step.after[name].load().astype(float) - step.before[name].load()


def _compare_updates(window: Window, alone: Step, optimizer: str, drift: float) -> Update | None:
    step, gaps, sizes = window.step, {}, {}
    norms = {name: gradient.norm for name, gradient in step.gradients.items() if gradient}
    noise = parity.GRADIENT_FLOOR * math.hypot(*norms.values())  # which Adam would blow up to a full update
    for name, norm in norms.items():
        if norm <= noise or name not in alone.before or alone.before[name].shape != step.before[name].shape:
            continue
        seen, wanted = _moved(step, name), _moved(alone, name)
        if min(numpy.linalg.norm(seen), numpy.linalg.norm(wanted)) <= _SMALLEST_UPDATE * step.before[name].norm:
            continue
        if step.learning_rates != alone.learning_rates:  # scaled by the world size
            wanted *= numpy.linalg.norm(seen) / numpy.linalg.norm(wanted)
        gaps[name], sizes[name] = float(numpy.linalg.norm(seen - wanted)), float(numpy.linalg.norm(wanted))
    if not gaps:
        return None
    error = math.hypot(*gaps.values()) / math.hypot(*sizes.values())
    beyond = tuple(name for name in gaps if gaps[name] > BOUND * sizes[name])
    rounded = window.began.coarse and (drift > _SAME_GRADIENT or step.learning_rates != alone.learning_rates)
    return Update(window.number, optimizer, error, beyond, rounded)


@derived
def updates_compared(evidence: Evidence) -> tuple[Update, ...]:
    """For as long as one process has had the same gradients at every step, and so has the same state."""
    if not evidence.job.alone or not evidence.job.alone.ranks:
        return ()
    trace, updates, drift = evidence.job.alone.ranks[0].trace, [], 0.0
    optimizers = {report.number: report.optimizer for report in evidence.traces[0].of(ShardsUpdated)}
    fitted = {step.windows[0].number: step for step in fits(evidence).steps}
    for number, (stepped, alone) in enumerate(zip(trace.of(SteppedAlone), trace.steps), start=1):
        compared = compare(evidence, fitted[number], stepped) if stepped.number == number in fitted else None
        if not compared or not compared.measure.holds:
            break
        drift = max(drift, compared.measure.error)
        if number in optimizers:
            updates.append(_compare_updates(fitted[number].windows[0], alone, optimizers[number], drift))
    return tuple(filter(None, updates))
