"""What a loss has been multiplied by."""

from __future__ import annotations

import math

from ..windows import Windows

# Wider than the rounding of a constant in bfloat16, and narrower than the gap between 1/n and 1/(n + 1) below n = 99.
TOLERANCE = 0.01


def near(value: float, wanted: float) -> bool:
    return math.isclose(value, wanted, rel_tol=TOLERANCE)


def mass(windows: Windows) -> float:
    """How many times the step counts its leading term, on the average rank. 1 for a mean over the step."""
    total = 0.0
    for window in windows:
        total += sum(window.leading_multipliers)
    return total / len(windows)
