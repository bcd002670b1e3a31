"""Each rank, optimizer and step verifies the same things. This leaves one line for each."""

from __future__ import annotations

from collections.abc import Sequence

from ...finding import Limit, Verified
from ...rule import Found


def without_repeats(found: Sequence[Found]) -> list[Found]:
    """With the worst error of each."""
    worst: dict[str, Verified] = {}
    for each in found:
        if isinstance(each, Verified) and (each.what not in worst or (each.error or 0) > (worst[each.what].error or 0)):
            worst[each.what] = each
    limits = dict.fromkeys(each for each in found if isinstance(each, Limit))
    return [*(each for each in found if not isinstance(each, (Verified, Limit))), *limits, *worst.values()]
