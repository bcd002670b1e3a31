"""Which optimizer steps of the ranks belong together. Under ``Join``, some take more than others."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.events.data import OutOfInputs
from ..core.trace import Trace
from .windows import Window, Windows


@dataclass(frozen=True)
class AfterJoin:
    """A step of the ranks that still had inputs. ``left`` is how one of the others ran out."""

    windows: Windows
    left: OutOfInputs


def line_up(
    by_rank: Sequence[Sequence[Window]], traces: Sequence[Trace]
) -> tuple[tuple[Windows, ...], tuple[AfterJoin, ...]]:
    """The steps that all took, and those that some took because the others had run out."""
    together: list[Windows] = []
    after_join = []
    exits = [trace.of(OutOfInputs) for trace in traces]
    for block in range(1 + max(map(len, exits), default=0)):
        in_block = [[window for window in windows if window.joins == block] for windows in by_rank]
        for step in itertools.zip_longest(*in_block):
            windows = tuple(filter(None, step))
            absent = [exits[rank] for rank, window in enumerate(step) if not window]
            if not absent:
                together.append(tuple(dataclasses.replace(window, number=len(together) + 1) for window in windows))
            elif all(len(left) > block for left in absent):  # and not merely killed before they got there
                after_join.append(AfterJoin(windows, absent[0][block]))
    return tuple(together), tuple(after_join)
