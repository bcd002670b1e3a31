"""The Lightning Trainer."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from ....core.cell import Cell, Optimization
from ....core.outcome import Environment
from ..plan import Turn, turns
from . import BASIC_AXES, features, lightning_setup

if TYPE_CHECKING:
    from ....launch.inside.job import Seat
    from ..workload import Workload

PACKAGES = ("lightning",)
EXPRESSES = (*BASIC_AXES, "optimizer", "comm_hook", "compile")

unsupported = lightning_setup.unsupported


def imports(environment: Environment) -> tuple[str, ...]:
    return lightning_setup.imports("lightning.pytorch", environment)


def train(workload: Workload, cell: Cell, seat: Seat) -> None:
    from torch.utils.data import DataLoader

    lightning = lightning_setup.package("lightning.pytorch")
    automatic = cell.optimization is Optimization.AUTOMATIC
    plan = turns(cell, seat.rank, workload.phases)
    # A GAN's training_step trains both networks, so it takes a whole window.
    size = 1 if workload.phases == 1 else workload.phases * cell.accumulate_grad_batches

    class Module(lightning.LightningModule):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.workload = workload
            self.automatic_optimization = automatic

        def configure_optimizers(self) -> Any:
            return features.optimizers(workload, cell)

        def on_train_start(self) -> None:
            features.add_comm_hook(self.trainer.model, cell)  # the strategy's own argument is ignored on CPU

        def training_step(self, batch: Any, number: int) -> Any:
            if automatic:
                return workload(plan[number].batch)[0]
            for turn in plan[number * size : (number + 1) * size]:
                self.take(turn)
            return None

        def take(self, turn: Turn) -> None:
            optimizer = self.optimizers()[turn.phase] if workload.phases > 1 else self.optimizers()
            if workload.toggles:
                self.toggle_optimizer(optimizer)
            if turn.first:
                optimizer.zero_grad(set_to_none=True)
            losses = workload(turn.batch, turn.phase)
            with contextlib.nullcontext() if turn.sync else self.trainer.model.no_sync():
                for loss in losses:
                    self.manual_backward(loss / cell.accumulate_grad_batches, retain_graph=loss is not losses[-1])
            if turn.last:
                optimizer.step()
            if workload.toggles:
                self.untoggle_optimizer(optimizer)

    workload.checkpoint(cell.checkpointing)
    features.compile_losses(workload, cell)
    trainer = lightning.Trainer(
        **lightning_setup.options(lightning, cell, seat),
        # Lightning rejects accumulate_grad_batches with manual optimization.
        accumulate_grad_batches=cell.accumulate_grad_batches if automatic else 1,
        max_epochs=1,
        use_distributed_sampler=False,
        default_root_dir=seat.folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), DataLoader(range(len(plan) // size)))
