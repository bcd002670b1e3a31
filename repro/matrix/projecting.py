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


def _tolerances(steps: Sequence[tuple[Step, RoundingMeasured]]) -> Mapping[str, float]:
    """From the worst step. A small tensor may have stayed put by chance, so it is also given the model's share."""
    tolerances: dict[str, float] = {}
    for step, nudged in steps:
        whole = math.hypot(*step.norms.values())
        share = math.hypot(*nudged.moved.values()) / whole if whole else 0.0
        relative = max(_MARGIN * share, nudged.by, _LEAST_TOLERANCE)
        for name, moved in nudged.moved.items():
            size = max(step.norms[name], GRADIENT_FLOOR * whole)
            tolerances[name] = max(tolerances.get(name, 0.0), _MARGIN * moved, relative * size)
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
