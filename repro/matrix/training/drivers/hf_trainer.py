"""The Trainer of transformers."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from ....core.cell import Cell, Checkpointing, Optimization, Precision
from ....core.outcome import Environment
from ..plan import LOSS_SCALE, batch_count
from . import BASIC_AXES, accelerate, release

if TYPE_CHECKING:
    from ....launch.inside.job import Seat
    from ..workload import Workload

PACKAGES = ("transformers", "accelerate")
EXPRESSES = BASIC_AXES


def imports(environment: Environment) -> tuple[str, ...]:
    return ("accelerate", "transformers.trainer")


def unsupported(cell: Cell, environment: Environment) -> str:
    if release(environment.transformers or "") < (4, 46):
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

    accelerate.fit_to_the_device()
    known = {field.name for field in dataclasses.fields(TrainingArguments)}
    options, through_accelerate = {}, {}
    for name, value in {"find_unused_parameters": False, **cell.ddp_options()}.items():  # its own default is True
        if f"ddp_{name}" in known:
            options[f"ddp_{name}"] = value
        else:
            through_accelerate[name] = value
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
        train_dataset=list(map(workload.row, range(batch_count(cell)))),
        optimizers=(workload.optimizers()[0], None),
    )
    _add_to_ddp_options(trainer.accelerator, through_accelerate)
    if trainer.accelerator.scaler:
        trainer.accelerator.scaler.load_state_dict({**trainer.accelerator.scaler.state_dict(), "scale": LOSS_SCALE})
    trainer.train()


def _add_to_ddp_options(accelerator: Any, options: dict[str, Any]) -> None:
    """For those that the Trainer has no argument for. Older releases set the handler only as they prepare the model."""
    build = accelerator.prepare

    def prepare(*objects: Any) -> Any:
        for name, value in options.items():
            setattr(accelerator.ddp_handler, name, value)
        return build(*objects)

    accelerator.prepare = prepare
