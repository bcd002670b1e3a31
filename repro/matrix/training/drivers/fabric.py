"""Lightning Fabric. It has no automatic mode, so ``automatic`` is the recipe of its docs: ``no_backward_sync``."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....core.cell import Cell
from ....core.outcome import Environment
from ..plan import turns
from . import BASIC_AXES, features, lightning_setup

if TYPE_CHECKING:
    from ....launch.inside.job import Seat
    from ..workload import Workload

PACKAGES = ("lightning",)
EXPRESSES = (*BASIC_AXES, "optimizer", "comm_hook", "compile")

unsupported = lightning_setup.unsupported


def imports(environment: Environment) -> tuple[str, ...]:
    return lightning_setup.imports("lightning.fabric", environment)


def train(workload: Workload, cell: Cell, seat: Seat) -> None:
    lightning = lightning_setup.package("lightning.fabric")
    fabric = lightning.Fabric(**lightning_setup.options(lightning, cell, seat))
    fabric.launch()
    workload.checkpoint(cell.checkpointing)
    features.compile_losses(workload, cell)
    model, *optimizers = fabric.setup(workload, *features.optimizers(workload.to(seat.device), cell))
    features.add_comm_hook(model._forward_module, cell)
    for turn in turns(cell, seat.rank, workload.phases):
        if turn.first:
            optimizers[turn.phase].zero_grad(set_to_none=True)
        for only in range(workload.losses_per_phase):
            with workload.phase(optimizers, turn.phase), fabric.no_backward_sync(model, enabled=not turn.sync):
                fabric.backward(model(turn.batch, turn.phase, only)[0] / cell.accumulate_grad_batches)
        if turn.last:
            optimizers[turn.phase].step()
