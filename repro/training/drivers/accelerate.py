"""accelerate. ``automatic`` is ``accelerator.accumulate``; the manual modes count the micro-batches themselves."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from ...cell import Cell, Optimization, Precision
from ...outcome import Environment
from ..plan import LOSS_SCALE, turns
from . import ddp_options

if TYPE_CHECKING:
    from ...launch.inside.job import Seat
    from ..workload import Workload


def imports(environment: Environment) -> tuple[str, ...]:
    return ("accelerate",)


def unsupported(cell: Cell, environment: Environment) -> str:
    if not environment.accelerate:
        return "accelerate is not installed (pip install accelerate)"
    if cell.world_size == 1:
        return "accelerate does not use DDP for one process"
    if cell.precision is Precision.FP16 and environment.device == "cpu":
        return "accelerate ignores fp16 on CPU"
    return ""


def allow_shared_gpus() -> None:
    """accelerate gives DDP the local rank as its GPU. This makes it leave the model where it is."""
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"


def train(workload: Workload, cell: Cell, seat: Seat) -> None:
    from accelerate import Accelerator, DistributedDataParallelKwargs, GradScalerKwargs

    allow_shared_gpus()
    automatic = cell.optimization is Optimization.AUTOMATIC
    accelerator = Accelerator(
        cpu=seat.device == "cpu",
        mixed_precision={Precision.FP32: "no", Precision.BF16: "bf16", Precision.FP16: "fp16"}[cell.precision],
        gradient_accumulation_steps=cell.accumulate_grad_batches if automatic else 1,
        kwargs_handlers=[DistributedDataParallelKwargs(**ddp_options(cell)), GradScalerKwargs(init_scale=LOSS_SCALE)],
    )
    workload.checkpoint(cell.checkpointing)
    model, *optimizers = accelerator.prepare(workload, *workload.optimizers())
    for turn in turns(cell, seat.rank, workload.phases):
        optimizer = optimizers[turn.phase]
        if automatic:
            with accelerator.accumulate(model):
                accelerator.backward(model(turn.batch)[0])
                optimizer.step()
                optimizer.zero_grad()
            continue
        if turn.first:
            optimizer.zero_grad(set_to_none=True)
        for only in range(workload.losses_per_phase):
            sync = contextlib.nullcontext() if turn.sync else accelerator.no_sync(model)
            with workload.phase(optimizers, turn.phase), sync:
                accelerator.backward(model(turn.batch, turn.phase, only)[0] / cell.accumulate_grad_batches)
        if turn.last:
            optimizer.step()
