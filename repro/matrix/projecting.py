"""Makes a cell's projection from the trace of its replay."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ..core.events.matrix import GradientsAtTheStart
from ..core.parity import GRADIENT_FLOOR
from ..core.projection import ProjectedStep, Projection, project
from ..core.trace import Trace

# Another stack may round a little worse than the nudge did, and a projection may overstate a distance.
_MARGIN = 3.0
# Five times the bound on one large batch in fp32, which also sums in another order.
_LEAST_TOLERANCE = 1e-4


def _share_for_all(step: GradientsAtTheStart) -> float:
    """The least tolerance of any parameter, as a share of its gradient.

    In 16 bits the nudge is a single rounding, under which a tensor may stay put by chance, so each gets the whole
    model's share. In float32 that would only let one kink of a ReLU blind the layers after it.
    """
    whole = math.hypot(*step.norms.values())
    if step.nudge < _LEAST_TOLERANCE or not whole:
        return _LEAST_TOLERANCE
    return max(step.nudge, _MARGIN * math.hypot(*step.moved.values()) / whole)


def _tolerances(steps: Sequence[GradientsAtTheStart]) -> Mapping[str, float]:
    """Each from the step that rounding moved most."""
    tolerances: dict[str, float] = {}
    for step in steps:
        floor, share = GRADIENT_FLOOR * math.hypot(*step.norms.values()), _share_for_all(step)
        for name, moved in step.moved.items():
            tolerances[name] = max(tolerances.get(name, 0.0), _MARGIN * moved, share * max(step.norms[name], floor))
    return {name: float(f"{tolerance:.3g}") for name, tolerance in tolerances.items()}


def projection_of(replay: Trace) -> Projection | None:
    if not (measured := replay.of(GradientsAtTheStart)):
        return None
    steps = []
    for step in measured:
        gradients = {name: project(name, gradient) for name, gradient in step.gradients.items()}
        steps.append(ProjectedStep(step.step, project("batches", step.batches), gradients))
    return Projection(project("weights", measured[0].weights), tuple(steps), _tolerances(measured))
