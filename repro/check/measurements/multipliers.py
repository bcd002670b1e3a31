"""What a loss has been multiplied by."""

from __future__ import annotations

import math

from ..windows import Window, Windows

# Wider than the rounding of a constant in bfloat16, and narrower than the gap between 1/n and 1/(n + 1) below n = 99.
TOLERANCE = 0.01


def near(value: float, wanted: float) -> bool:
    return math.isclose(value, wanted, rel_tol=TOLERANCE)


def with_a_loss(windows: Windows) -> list[Window]:
    """In a pipeline, only the last stage has one."""
    return [window for window in windows if window.leading_multipliers]


def mass(windows: Windows) -> float:
    """How many times the step counts its leading term, on the average rank that has one. 1 for a mean over the step."""
    sums = [sum(window.leading_multipliers) for window in with_a_loss(windows)]
    return sum(sums) / len(sums) if sums else 0.0


def counted(windows: Windows) -> float | None:
    """How many times the mean over a rank's samples is in the step's losses. ``None`` if they cannot be read."""
    leading = next((window.micro_batches[-1].loss.leading for window in with_a_loss(windows)), None)
    return mass(windows) * (1 if leading.mean else leading.count * leading.inside) if leading else None


def is_an_average(windows: Windows) -> bool:
    """Only then is there a right scale for the gradient: a sum has none."""
    leading = next((window.micro_batches[-1].loss.leading for window in with_a_loss(windows)), None)
    return leading is not None and (leading.mean or near(counted(windows) or 0, 1))
