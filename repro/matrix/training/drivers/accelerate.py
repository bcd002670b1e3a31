"""accelerate. ``automatic`` is ``accelerator.accumulate``; the manual modes count the micro-batches themselves."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any, Iterable

from ....core.cell import Cell, Optimization, Precision
from ....core.outcome import Environment
from ....core.resume_axes import Loader
from ....launch.inside import rehearsal
from ..plan import LOSS_SCALE, Turn, turns
from . import BASIC_AXES, epochs, features

if TYPE_CHECKING:
    from ....launch.inside.job import RankContext
    from ..workload import Workload

PACKAGES = ("accelerate",)
EXPRESSES = (*BASIC_AXES, "comm_hook", "compile")
# Those that its DistributedDataParallelKwargs has.
_DDP_OPTIONS = {"static_graph", "find_unused_parameters", "bucket_cap_mb", "gradient_as_bucket_view"}


def imports(environment: Environment) -> tuple[str, ...]:
    return ("accelerate",)


def unsupported(cell: Cell, environment: Environment) -> str:
    for name in cell.ddp_options().keys() - _DDP_OPTIONS:
        return f"accelerate does not pass {name} on to DDP"
    if cell.world_size == 1:
        return "accelerate does not use DDP for one process"
    if cell.precision is Precision.FP16 and environment.device == "cpu":
        return "accelerate ignores fp16 on CPU"
    return ""


def fit_to_the_device() -> None:
    # accelerate gives DDP the local rank as its GPU, which ranks that share one do not have.
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
    if rehearsal.wanted():
        rehearsal.give_accelerate_a_scaler()


def _loader_options(cell: Cell) -> dict[str, Any]:
    """None for a plain loader, as older releases lack the argument."""
    if cell.loader is not Loader.STATEFUL:
        return {}
    from accelerate import DataLoaderConfiguration

    return {"dataloader_config": DataLoaderConfiguration(use_stateful_dataloader=True)}


def _epochs(accelerator: Any, cell: Cell, context: RankContext) -> Iterable[Turn]:
    """As its guide to checkpoints teaches. It makes the loader a stateful one itself."""
    from torch.utils.data import DataLoader

    loader = accelerator.prepare(DataLoader(epochs.samples(cell), shuffle=cell.shuffle, num_workers=cell.workers))
    place, folder = epochs.Place(), epochs.checkpoint_folder(context)
    accelerator.register_for_checkpointing(place)

    def rest() -> Any:
        if cell.loader is Loader.STATEFUL:  # saved on its last batch, it is already at the next epoch
            return loader if place.done < len(loader) else ()
        return accelerator.skip_first_batches(loader, place.done) if place.done else loader

    if folder.exists():
        accelerator.load_state(str(folder))
    return epochs.turns(cell, place, rest, lambda: accelerator.save_state(str(folder)))


def train(workload: Workload, cell: Cell, context: RankContext) -> None:
    from accelerate import Accelerator, DistributedDataParallelKwargs, GradScalerKwargs

    fit_to_the_device()
    automatic = cell.optimization is Optimization.AUTOMATIC
    accelerator = Accelerator(
        cpu=context.device == "cpu",
        mixed_precision={Precision.FP32: "no", Precision.BF16: "bf16", Precision.FP16: "fp16"}[cell.precision],
        gradient_accumulation_steps=cell.accumulate_grad_batches if automatic else 1,
        kwargs_handlers=[DistributedDataParallelKwargs(**cell.ddp_options()), GradScalerKwargs(init_scale=LOSS_SCALE)],
        **_loader_options(cell),
    )
    workload.checkpoint(cell.checkpointing)
    features.compile_losses(workload, cell)
    model, *optimizers = accelerator.prepare(workload, *workload.optimizers())
    features.add_comm_hook(model, cell)
    for turn in _epochs(accelerator, cell, context) if cell.resumes else turns(cell, context.rank, workload.phases):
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
