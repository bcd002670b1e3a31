"""Which release to try next. Pure: releases are places in a row that runs from the good end to the bad one."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping

from .trial import Result

# A longer stretch between two releases that both fail differently is not worth its gigabytes.
LONGEST_GAP = 3


def bounds(results: Mapping[int, Result], doubtful: Collection[int] = ()) -> tuple[int, int]:
    """The first bad place, after the last one that is known not to have the failure.

    Another failure may hide the one that is looked for, so it counts only while nothing before it is good,
    and never at a ``doubtful`` place.
    """
    bad = min(place for place, result in results.items() if result is Result.BAD)
    good, failing_otherwise = [], []
    for place, result in results.items():
        if place >= bad or place in doubtful:
            continue
        if result is Result.GOOD:
            good.append(place)
        elif result is not Result.SKIPPED:
            failing_otherwise.append(place)
    return max(good or failing_otherwise), bad


def following(results: Mapping[int, Result], doubtful: Collection[int] = ()) -> int | None:
    """The next place to try, or ``None`` when the bounds cannot be moved closer."""
    good, bad = bounds(results, doubtful)
    outer, inner = [], []
    for left, right in itertools.pairwise(sorted(results)):
        untried = right - left - 1
        if left < good or right > bad or not untried:
            continue
        if left == good or right == bad:
            outer.append((left, right))
        elif untried <= LONGEST_GAP or not results[left] is results[right] is Result.CHANGED:
            inner.append((left, right))
    # Only a gap beside a bound is likely to move it: unusable releases come in stretches.
    left, right = max(outer or inner, key=lambda gap: gap[1] - gap[0], default=(0, 0))
    return (left + right) // 2 if right else None


def steps_left(results: Mapping[int, Result], doubtful: Collection[int] = ()) -> int:
    """How many more releases the search needs at most, if none is skipped."""
    good, bad = bounds(results, doubtful)
    untried = set(range(good, bad)) - results.keys()
    return len(untried).bit_length()
