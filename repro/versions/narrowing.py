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
    before = [place for place in results if place < bad and place not in doubtful]
    good = [place for place in before if results[place] is Result.GOOD]
    return max(good or (place for place in before if results[place] is not Result.SKIPPED)), bad


def following(results: Mapping[int, Result], doubtful: Collection[int] = ()) -> int | None:
    """The next place to try, or ``None`` when the bounds cannot be moved closer."""
    good, bad = bounds(results, doubtful)
    tried = sorted(place for place in results if good <= place <= bad)
    gaps = [(left, right) for left, right in itertools.pairwise(tried) if right - left > 1]
    # Only a gap beside a bound is likely to move it: unusable releases come in stretches.
    outer = [(left, right) for left, right in gaps if left == good or right == bad]
    inner = [
        (left, right)
        for left, right in gaps
        if right - left - 1 <= LONGEST_GAP or not results[left] is results[right] is Result.CHANGED
    ]
    left, right = max(outer or inner, key=lambda gap: gap[1] - gap[0], default=(0, 0))
    return (left + right) // 2 if right else None


def steps_left(results: Mapping[int, Result], doubtful: Collection[int] = ()) -> int:
    """How many more releases the search needs at most, if none is skipped."""
    good, bad = bounds(results, doubtful)
    return sum(place not in results for place in range(good, bad)).bit_length()
