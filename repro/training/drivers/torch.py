"""A raw torch loop. It has no automatic mode, so ``automatic`` is the recipe of torch's docs: ``no_sync``."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from ...cell import Cell
from ...outcome import Environment
from ..plan import turns
from . import ddp_options, gradient_scaler

if TYPE_CHECKING:
    from ...launch.inside.job import Seat
    from ..workload import Workload


def imports(environment: Environment) -> tuple[str, ...]:
    return ()


def unsupported(cell: Cell, environment: Environment) -> str:
    return ""


def train(workload: Workload, cell: Cell, seat: Seat) -> None:
    from torch.nn.parallel import DistributedDataParallel

    from ..workload import autocast

    workload.checkpoint(cell.checkpointing)
    device_ids = None if seat.device == "cpu" else [seat.device]
    model = DistributedDataParallel(workload.to(seat.device), device_ids, **ddp_options(cell))
    optimizers, scaler = workload.optimizers(), gradient_scaler(cell, seat.device)
    for turn in turns(cell, seat.rank, workload.phases):
        optimizer = optimizers[turn.phase]
        if turn.first:
            optimizer.zero_grad(set_to_none=True)
        # DDP arms itself in the forward, so each backward has a forward of its own.
        for only in range(workload.losses_per_phase):
            with workload.phase(optimizers, turn.phase), contextlib.nullcontext() if turn.sync else model.no_sync():
                with autocast(cell.precision, seat.device):
                    loss = model(turn.batch, turn.phase, only)[0] / cell.accumulate_grad_batches
                (scaler.scale(loss) if scaler else loss).backward()
        if turn.last and scaler:
            scaler.step(optimizer)
            scaler.update()
        elif turn.last:
            optimizer.step()
