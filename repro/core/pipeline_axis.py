"""The values of the axis ``pipeline``, and its evidence. ``cell.py`` declares the axis."""

from __future__ import annotations

from typing import Any

from .axes import StringEnum
from .observed import Observed

RANKS_OF_A_PIPELINE = 2
# The model is a chain of so many blocks, which is one for each stage where a rank has two stages.
BLOCKS = 4
# In one step() of a schedule. The zero-bubble schedules need two for each rank to fill their bubbles.
MICRO_BATCHES = 4


class Pipeline(StringEnum):
    NONE = "none"
    GPIPE = "gpipe"
    ONE_F_ONE_B = "1f1b"
    INTERLEAVED_1F1B = "interleaved_1f1b"
    INTERLEAVED_ZERO_BUBBLE = "interleaved_zero_bubble"
    ZBV = "zbv"

    @property
    def schedule(self) -> str:
        """Its class in ``torch.distributed.pipelining``."""
        return _SCHEDULES.get(self.value, "")

    @property
    def splits_the_backward(self) -> bool:
        """Into the gradients of a stage's inputs and, later, those of its weights."""
        return self in (Pipeline.INTERLEAVED_ZERO_BUBBLE, Pipeline.ZBV)

    @property
    def stages(self) -> int:
        return RANKS_OF_A_PIPELINE if self in (Pipeline.GPIPE, Pipeline.ONE_F_ONE_B) else BLOCKS

    def stages_of(self, rank: int) -> list[int]:
        """``rank`` counts within one pipeline. A V ends on the rank where it began."""
        return [rank, BLOCKS - 1 - rank] if self is Pipeline.ZBV else [*range(rank, self.stages, RANKS_OF_A_PIPELINE)]

    def blocks_of(self, stage: int) -> range:
        size = BLOCKS // self.stages
        return range(stage * size, (stage + 1) * size)

    @property
    def last_block_of_the_first_rank(self) -> int:
        return self.blocks_of(self.stages_of(0)[-1])[-1]


_SCHEDULES = {
    "gpipe": "ScheduleGPipe",
    "1f1b": "Schedule1F1B",
    "interleaved_1f1b": "ScheduleInterleaved1F1B",
    "interleaved_zero_bubble": "ScheduleInterleavedZeroBubble",
    "zbv": "ScheduleZBVZeroBubble",
}


def ran_that_schedule(cell: Any, observed: Observed) -> str:
    for rank in observed.ranks:
        if rank.schedule != cell.pipeline.schedule:
            return f"the pipeline's schedule was {rank.schedule or 'none'}, not {cell.pipeline}"
    if cell.pipeline is not Pipeline.NONE and observed.ranks[0].weights.keys() & observed.ranks[1].weights.keys():
        return "the two ranks of a pipeline held the same weights"
    return ""
