"""Which micro-batch each rank takes, and when the optimizers step. The drivers follow this plan."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from ...core.cell import Cell, Optimization

# One more than a proof needs, so that a step that the gradient scaler skips does not void the run.
WINDOWS = 4
# The scaler's usual start, 65536, overflows fp16 and spends the first steps on backing off.
LOSS_SCALE = 1024.0


def batch_count(cell: Cell) -> int:
    return WINDOWS * cell.batches_a_step


@dataclass(frozen=True)
class Turn:
    """One micro-batch, for the optimizer ``phase``. ``first`` and ``last`` are its place in the window."""

    batch: int
    phase: int
    first: bool
    last: bool
    sync: bool


def ranks_training(cell: Cell, window: int) -> int:
    """With uneven inputs, the last rank runs out half way."""
    return cell.replicas - (cell.joins and window >= WINDOWS // 2)


def batches_of(cell: Cell, window: int) -> list[int]:
    """Those of all the replicas that still train."""
    indices = range(window * cell.batches_a_step, (window + 1) * cell.batches_a_step)
    return [index for index in indices if index % cell.replicas < ranks_training(cell, window)]


def turn(cell: Cell, batch: int, number: int, phase: int = 0) -> Turn:
    """``number`` counts this rank's micro-batches, from the start of a window."""
    micro = number % cell.accumulate_grad_batches
    last = micro == cell.accumulate_grad_batches - 1
    return Turn(batch, phase, micro == 0, last, sync=last or cell.optimization is Optimization.MANUAL)


def turns(cell: Cell, rank: int, phases: int) -> list[Turn]:
    """Batches are dealt round the ranks. Each optimizer in turn goes through the whole window."""
    size, plan = cell.accumulate_grad_batches, []
    for window, phase, micro in itertools.product(range(WINDOWS), range(phases), range(size)):
        if rank < ranks_training(cell, window):
            plan.append(turn(cell, (window * size + micro) * cell.world_size + rank, micro, phase))
    return plan
