"""The Trainer of transformers."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from ...cell import Cell, Checkpointing, Optimization, Precision
from ...outcome import Environment
from ..plan import LOSS_SCALE, batch_count
from . import accelerate, ddp_options, release

if TYPE_CHECKING:
    from ...launch.inside.job import Seat
    from ..workload import Workload


def imports(environment: Environment) -> tuple[str, ...]:
    return ("accelerate", "transformers.trainer")


def unsupported(cell: Cell, environment: Environment) -> str:
    if not environment.transformers:
        return "transformers is not installed (pip install transformers)"
    if release(environment.transformers) < (4, 46):
        return f"the driver needs transformers 4.46 or later, and this is {environment.transformers}"
    if cell.optimization is not Optimization.AUTOMATIC:
        return "the HF Trainer has no manual optimization"
    return accelerate.unsupported(cell, environment)


def train(workload: Workload, cell: Cell, seat: Seat) -> None:
    from torch.utils.data import SequentialSampler
    from transformers import Trainer, TrainingArguments

    class InOrder(Trainer):
        def _get_train_sampler(self, *dataset: Any) -> Any:  # the one way that 4.x and 5.x share
            return SequentialSampler(self.train_dataset)

    accelerate.allow_shared_gpus()
    known = {field.name for field in dataclasses.fields(TrainingArguments)}
    options = {f"ddp_{name}": value for name, value in ddp_options(cell).items() if f"ddp_{name}" in known}
    if cell.checkpointing is not Checkpointing.NONE:
        name = "activation_checkpointing" if "activation_checkpointing" in known else "gradient_checkpointing"
        options.update({name: True, f"{name}_kwargs": {"use_reentrant": cell.checkpointing is Checkpointing.REENTRANT}})
    arguments = TrainingArguments(
        output_dir=seat.folder,
        use_cpu=seat.device == "cpu",
        ddp_backend=seat.job.backend,
        bf16=cell.precision is Precision.BF16,
        fp16=cell.precision is Precision.FP16,
        gradient_accumulation_steps=cell.accumulate_grad_batches,
        per_device_train_batch_size=1,  # one row is one batch's number
        num_train_epochs=1,
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = InOrder(
        model=workload.to(seat.device),
        args=arguments,
        train_dataset=[{"index": index} for index in range(batch_count(cell))],
        optimizers=(workload.optimizers()[0], None),
    )
    if "ddp_static_graph" not in known:  # older releases take it only through accelerate
        build = trainer.accelerator.prepare

        def prepare(*objects: Any) -> Any:
            trainer.accelerator.ddp_handler.static_graph = cell.static_graph
            return build(*objects)

        trainer.accelerator.prepare = prepare
    if trainer.accelerator.scaler:
        trainer.accelerator.scaler.load_state_dict({**trainer.accelerator.scaler.state_dict(), "scale": LOSS_SCALE})
    trainer.train()
