"""Which micro-batch each rank takes, and when the optimizers step. The drivers follow this plan."""

from __future__ import annotations

from dataclasses import dataclass

from ..cell import Cell, Optimization

# One more than a proof needs, so that a step that the gradient scaler skips does not void the run.
WINDOWS = 4
# The scaler's usual start, 65536, overflows fp16 and spends the first steps on backing off.
LOSS_SCALE = 1024.0
# Smaller than any layer's weight.
TINY_BUCKET_MB = 1e-4


def batch_count(cell: Cell) -> int:
    return WINDOWS * cell.accumulate_grad_batches * cell.world_size


@dataclass(frozen=True)
class Turn:
    """One micro-batch, for the optimizer ``phase``. ``first`` and ``last`` are its place in the window."""

    batch: int
    phase: int
    first: bool
    last: bool
    sync: bool


def turns(cell: Cell, rank: int, phases: int) -> list[Turn]:
    """Batches are dealt round the ranks. Each optimizer in turn goes through the whole window."""
    size = cell.accumulate_grad_batches
    return [
        Turn(
            batch=(window * size + micro) * cell.world_size + rank,
            phase=phase,
            first=micro == 0,
            last=micro == size - 1,
            sync=micro == size - 1 or cell.optimization is Optimization.MANUAL,
        )
        for window in range(WINDOWS)
        for phase in range(phases)
        for micro in range(size)
    ]
