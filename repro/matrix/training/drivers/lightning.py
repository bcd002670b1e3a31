"""The Lightning Trainer."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from ....core.cell import Cell, Optimization
from ....core.outcome import Environment
from ....core.resume_axes import EPOCHS, Resume
from ..plan import Turn, turn, turns
from . import BASIC_AXES, epochs, features, lightning_setup

if TYPE_CHECKING:
    from ....launch.inside.job import RankContext
    from ..workload import Workload

PACKAGES = ("lightning",)
EXPRESSES = (*BASIC_AXES, "optimizer", "comm_hook", "compile")

unsupported = lightning_setup.unsupported


def imports(environment: Environment) -> tuple[str, ...]:
    return lightning_setup.imports("lightning.pytorch", environment)


def _saver(lightning: Any, cell: Cell, context: RankContext) -> Any:
    """Without a number of steps, it saves at the end of each epoch."""
    steps = None if cell.resume is Resume.EPOCH_END else cell.resume.steps_before_the_save
    folder = epochs.checkpoint_folder(context)
    return lightning.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=steps)


def train(workload: Workload, cell: Cell, context: RankContext) -> None:
    from torch.utils.data import DataLoader

    lightning = lightning_setup.package("lightning.pytorch")
    automatic = cell.optimization is Optimization.AUTOMATIC
    plan = turns(cell, context.rank, workload.phases)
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
            own = [turn(cell, int(batch), number)] if cell.resumes else plan[number * size : (number + 1) * size]
            if automatic:
                return workload(own[0].batch)[0]
            for each in own:
                self.take(each)
            return None

        def take(self, turn: Turn) -> None:
            optimizer = self.optimizers()[turn.phase] if workload.phases > 1 else self.optimizers()
            if workload.toggles:
                self.toggle_optimizer(optimizer)
            if turn.first:
                optimizer.zero_grad(set_to_none=True)
            losses = workload(turn.batch, turn.phase)[: workload.losses_per_phase]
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
        **lightning_setup.options(lightning, cell, context),
        # Lightning rejects accumulate_grad_batches with manual optimization.
        accumulate_grad_batches=cell.accumulate_grad_batches if automatic else 1,
        max_epochs=EPOCHS if cell.resumes else 1,
        use_distributed_sampler=cell.resumes,
        default_root_dir=context.folder,
        logger=False,
        enable_checkpointing=cell.resumes,
        callbacks=[_saver(lightning, cell, context)] if cell.resumes else None,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if not cell.resumes:
        trainer.fit(Module(), DataLoader(range(len(plan) // size)))
        return
    file = epochs.checkpoint_folder(context) / f"step={cell.resume.steps_before_the_save}.ckpt"
    # The Trainer's own sampler shuffles a loader for training, even one that was built with shuffle=False.
    order = {"shuffle": True} if cell.shuffle else {"sampler": epochs.distributed_sampler(cell)}
    trainer.fit(Module(), epochs.loader(cell, **order), ckpt_path=file if file.exists() else None)
