"""The Trainer of transformers."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from ....core.cell import Cell, Checkpointing, Optimization, Precision
from ....core.outcome import Environment
from ....core.resume_axes import EPOCHS, STEPS_AN_EPOCH, Loader, Resume
from ..plan import LOSS_SCALE, batch_count
from . import BASIC_AXES, accelerate, epochs, release

if TYPE_CHECKING:
    from ....launch.inside.job import RankContext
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
    if cell.loader is Loader.STATEFUL:
        return "the HF Trainer does not save the state of a loader"
    return accelerate.unsupported(cell, environment)


def _of_a_resume(cell: Cell, known: set[str]) -> dict[str, Any]:
    """The Trainer's arguments. ``known`` are those of this release."""
    options: dict[str, Any] = {"num_train_epochs": EPOCHS, "dataloader_num_workers": cell.workers}
    if cell.resume is Resume.EPOCH_END:
        options["save_strategy"] = "epoch"
    else:
        options.update(save_strategy="steps", save_steps=cell.resume.steps_before_the_save)
    if cell.loader is Loader.ITERABLE:  # it has no length, so its epochs cannot be counted
        options["max_steps"] = EPOCHS * STEPS_AN_EPOCH
    if cell.loader is Loader.BY_LENGTH and "group_by_length" in known:
        options["group_by_length"] = True
    elif cell.loader is Loader.BY_LENGTH:
        options["train_sampling_strategy"] = "group_by_length"
    return options


def _dataset(workload: Workload, cell: Cell) -> Any:
    from torch.utils.data import IterableDataset, get_worker_info

    rows = list(map(workload.row, range(batch_count(cell))))

    class Stream(IterableDataset):
        def __iter__(self) -> Any:
            worker = get_worker_info()
            return iter(rows[worker.id :: worker.num_workers] if worker else rows)

    if cell.loader is Loader.BY_LENGTH:  # it goes by the length of this column
        return [{**row, "input_ids": [0]} for row in rows]
    return Stream() if cell.loader is Loader.ITERABLE else rows


def _without_the_lengths(rows: list[dict[str, Any]]) -> Any:
    from transformers import default_data_collator

    return default_data_collator([{name: row[name] for name in row if name != "input_ids"} for row in rows])


def train(workload: Workload, cell: Cell, context: RankContext) -> None:
    from torch.utils.data import SequentialSampler
    from transformers import Trainer, TrainingArguments

    class InOrder(Trainer):
        def _get_train_sampler(self, *dataset: Any) -> Any:  # the one way that 4.x and 5.x share
            return SequentialSampler(self.train_dataset)

    accelerate.fit_to_the_device()
    known = {field.name for field in dataclasses.fields(TrainingArguments)}
    options = _of_a_resume(cell, known) if cell.resumes else {"num_train_epochs": 1, "save_strategy": "no"}
    through_accelerate = {}
    for name, value in {"find_unused_parameters": False, **cell.ddp_options()}.items():  # its own default is True
        if f"ddp_{name}" in known:
            options[f"ddp_{name}"] = value
        else:
            through_accelerate[name] = value
    if cell.checkpointing is not Checkpointing.NONE:
        name = "activation_checkpointing" if "activation_checkpointing" in known else "gradient_checkpointing"
        options.update({name: True, f"{name}_kwargs": {"use_reentrant": cell.checkpointing is Checkpointing.REENTRANT}})
    arguments = TrainingArguments(
        output_dir=str(epochs.checkpoint_folder(context)),
        use_cpu=context.device == "cpu",
        ddp_backend=context.job.backend,
        bf16=cell.precision is Precision.BF16,
        fp16=cell.precision is Precision.FP16,
        gradient_accumulation_steps=cell.accumulate_grad_batches,
        per_device_train_batch_size=1,  # one row is one batch's number
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = (Trainer if cell.shuffle or cell.loader is not Loader.PLAIN else InOrder)(
        model=workload.to(context.device),
        args=arguments,
        train_dataset=_dataset(workload, cell),
        data_collator=_without_the_lengths,
        optimizers=(workload.optimizers()[0], None),
    )
    _add_to_ddp_options(trainer.accelerator, through_accelerate)
    if trainer.accelerator.scaler:
        trainer.accelerator.scaler.load_state_dict({**trainer.accelerator.scaler.state_dict(), "scale": LOSS_SCALE})
    saved = epochs.checkpoint_folder(context) / f"checkpoint-{cell.resume.steps_before_the_save}"
    trainer.train(resume_from_checkpoint=str(saved) if saved.exists() else None)


def _add_to_ddp_options(accelerator: Any, options: dict[str, Any]) -> None:
    """For those that the Trainer has no argument for. Older releases set the handler only as they prepare the model."""
    build = accelerator.prepare

    def prepare(*objects: Any) -> Any:
        for name, value in options.items():
            setattr(accelerator.ddp_handler, name, value)
        return build(*objects)

    accelerator.prepare = prepare
