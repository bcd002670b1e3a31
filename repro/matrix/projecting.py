"""Makes a cell's projection from the trace of its replay, whose gradients are the ranks' own in a match."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ..core.events.matrix import RoundingMeasured
from ..core.parity import GRADIENT_FLOOR
from ..core.projection import ProjectedStep, Projection, project
from ..core.trace import Step, Trace

# Another stack may round a little worse than the nudge did, and a projection may overstate a distance.
_MARGIN = 3.0
# Five times the bound on one large batch in fp32, which also sums in another order.
_LEAST_TOLERANCE = 1e-4


def _share_for_all(step: Step, nudged: RoundingMeasured) -> float:
    """The least tolerance of any parameter, as a share of its gradient.

    In 16 bits the nudge is a single rounding, under which a tensor may stay put by chance, so each gets the whole
    model's share. In float32 that would only let one kink of a ReLU blind the layers after it.
    """
    whole = math.hypot(*step.norms.values())
    if nudged.by < _LEAST_TOLERANCE or not whole:
        return _LEAST_TOLERANCE
    return max(nudged.by, _MARGIN * math.hypot(*nudged.moved.values()) / whole)


def _tolerances(steps: Sequence[tuple[Step, RoundingMeasured]]) -> Mapping[str, float]:
    """Each from the step that rounding moved most."""
    tolerances: dict[str, float] = {}
    for step, nudged in steps:
        floor, share = GRADIENT_FLOOR * math.hypot(*step.norms.values()), _share_for_all(step, nudged)
        for name, moved in nudged.moved.items():
            tolerances[name] = max(tolerances.get(name, 0.0), _MARGIN * moved, share * max(step.norms[name], floor))
    return {name: float(f"{tolerance:.3g}") for name, tolerance in tolerances.items()}


def projection_of(rank: Trace, replay: Trace) -> Projection:
    """The replay starts each step from the weights of ``rank``."""
    projected, measured = [], []
    for earlier, (theirs, step) in enumerate(zip(rank.steps, replay.steps)):
        for nudged in () if theirs.skipped else replay.of(RoundingMeasured, earlier):
            measured.append((step, nudged))
            inputs = project(theirs.before), project({"batches": nudged.batches})
            gradients = {name: project({name: gradient}) for name, gradient in step.gradients.items() if gradient}
            projected.append(ProjectedStep(earlier + 1, *inputs, gradients))
    return Projection(tuple(projected), _tolerances(measured))
