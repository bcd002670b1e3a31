"""Lightning Fabric. It has no automatic mode, so ``automatic`` is the recipe of its docs: ``no_backward_sync``."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...cell import Cell
from ...outcome import Environment
from ..plan import turns
from . import lightning_setup

if TYPE_CHECKING:
    from ...launch.inside.job import Seat
    from ..workload import Workload

unsupported = lightning_setup.unsupported


def imports(environment: Environment) -> tuple[str, ...]:
    return lightning_setup.imports("lightning.fabric", environment)


def train(workload: Workload, cell: Cell, seat: Seat) -> None:
    lightning = lightning_setup.package("lightning.fabric")
    fabric = lightning.Fabric(**lightning_setup.options(lightning, cell, seat))
    fabric.launch()
    workload.checkpoint(cell.checkpointing)
    model, *optimizers = fabric.setup(workload, *workload.optimizers())
    for turn in turns(cell, seat.rank, workload.phases):
        if turn.first:
            optimizers[turn.phase].zero_grad(set_to_none=True)
        for only in range(workload.losses_per_phase):
            with workload.phase(optimizers, turn.phase), fabric.no_backward_sync(model, enabled=not turn.sync):
                fabric.backward(model(turn.batch, turn.phase, only)[0] / cell.accumulate_grad_batches)
        if turn.last:
            optimizers[turn.phase].step()
