"""The body of ``train(model, rank)`` in each framework. Each follows its driver in ``training/drivers``."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from ...core.cell import (
    Cell,
    Compile,
    Framework,
    Optimization,
    Optimizer,
    Precision,
    Strategy,
    UnevenInputs,
)
from ...core.resume_axes import Loader
from . import loops, pipelines, resumes, trainers, wrappers
from .loops import SCALER, Dialect
from .source import Source, call, keywords


def _compile(source: Source, cell: Cell) -> None:
    if cell.compile is not Compile.NONE:
        source.needs("import torch._dynamo")
        if cell.compile is Compile.PYTHON_REDUCER:
            source.write('torch._dynamo.config.optimize_ddp = "python_reducer"')
        source.write('model.compile(backend="aot_eager")')


def _loop(source: Source, cell: Cell, dialect: Dialect, checkpoint: resumes.Checkpoint | None) -> None:
    def write_a_micro_batch() -> None:
        loops.write_backwards(source, cell, dialect)
        with source.block(f"if {loops.LAST_MICRO_BATCH}", cell.accumulate_grad_batches > 1):
            source.write(*dialect.step, "optimizer.zero_grad()")

    if checkpoint:
        resumes.write_epochs(source, cell, checkpoint, write_a_micro_batch)
    else:
        loops.write_loop(source, cell, dialect)


def _shard(source: Source, cell: Cell) -> Dialect:
    hybrid = cell.strategy is Strategy.HSDP
    source.needs("from torch.distributed.device_mesh import init_device_mesh")
    shape = '(RANKS // 2, 2), mesh_dim_names=("replicate", "shard")' if hybrid else "(RANKS,)"
    source.write(f'mesh = init_device_mesh("cpu", {shape})')
    wrappers.shard(source, cell, "model", "mesh")
    return Dialect("model", require_sync="model.set_requires_" + ("all_reduce" if hybrid else "gradient_sync"))


def _torch(source: Source, cell: Cell) -> None:
    if cell.strategy is Strategy.DDP:
        source.write("wrapped = " + wrappers.ddp(cell, "model"))
        wrappers.add_comm_hook(source, cell, "wrapped")
        dialect = Dialect()
    else:
        dialect = _shard(source, cell)
    optimizers = loops.write_optimizers(source, cell)
    if cell.precision is Precision.FP16:
        source.write(f"scaler = {SCALER}")
        step = "scaler.step(optimizer)", "scaler.update()"
        dialect = dataclasses.replace(dialect, backward="scaler.scale({loss}).backward()", step=step)
    if cell.joins:
        source.needs("from torch.distributed.algorithms.join import Join")
    joinables = f"[wrapped, {optimizers}]" if cell.optimizer is Optimizer.ZERO else "[wrapped]"
    divisor = "divide_by_initial_world_size=False" * (cell.uneven_inputs is UnevenInputs.JOIN_ACTIVE)
    with source.block("with " + call("Join", joinables, divisor), cell.joins):
        checkpoint = resumes.of_torch(source, cell, dialect.forward) if cell.resumes else None
        _loop(source, cell, dataclasses.replace(dialect, autocasts=True), checkpoint)


def _fabric(source: Source, cell: Cell) -> None:
    source.write("fabric = " + call("L.Fabric", *trainers.lightning_options(source, cell, "fabric")), "fabric.launch()")
    optimizers = loops.write_optimizers(source, cell)
    source.write(f"wrapped, {optimizers} = fabric.setup(model, {optimizers})")
    wrappers.add_comm_hook(source, cell, "wrapped._forward_module")
    dialect = Dialect(backward="fabric.backward({loss})", no_sync="fabric.no_backward_sync(wrapped)")
    _loop(source, cell, dialect, resumes.of_fabric(source, cell) if cell.resumes else None)


def _accelerate(source: Source, cell: Cell) -> None:
    automatic = cell.optimization is Optimization.AUTOMATIC
    source.needs("from accelerate import Accelerator, DistributedDataParallelKwargs")
    source.write("ddp = " + call("DistributedDataParallelKwargs", *keywords(cell.ddp_options())))
    precision = 'mixed_precision="bf16"' * (cell.precision is Precision.BF16)
    accumulation = "gradient_accumulation_steps=ACCUMULATE" * (automatic and cell.accumulate_grad_batches > 1)
    options = ["cpu=True", precision, accumulation, "kwargs_handlers=[ddp]"]
    if cell.loader is Loader.STATEFUL:
        source.needs("from accelerate import DataLoaderConfiguration")
        options.append("dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)")
    source.write("accelerator = " + call("Accelerator", *options))
    optimizers = loops.write_optimizers(source, cell)
    source.write(f"wrapped, {optimizers} = accelerator.prepare(model, {optimizers})")
    wrappers.add_comm_hook(source, cell, "wrapped")
    checkpoint = resumes.of_accelerate(source, cell) if cell.resumes else None

    def write_a_micro_batch() -> None:
        with source.block("with accelerator.accumulate(wrapped)"):
            source.write(f"accelerator.backward({loops.loss(cell, 'wrapped', 'index')})")
            source.write("optimizer.step()", "optimizer.zero_grad()")

    if not automatic:
        dialect = Dialect(backward="accelerator.backward({loss})", no_sync="accelerator.no_sync(wrapped)")
        _loop(source, cell, dialect, checkpoint)
    elif checkpoint:
        resumes.write_epochs(source, cell, checkpoint, write_a_micro_batch)
    else:
        with source.block(f"for index in range({loops.micro_batches(cell)})"):
            write_a_micro_batch()


_WRITERS: Mapping[Framework, Callable[[Source, Cell], None]] = {
    Framework.TORCH: _torch,
    Framework.FABRIC: _fabric,
    Framework.LIGHTNING: trainers.write_lightning,
    Framework.ACCELERATE: _accelerate,
    Framework.HF_TRAINER: trainers.write_hf_trainer,
}


# With one micro-batch a step, or in a framework without an automatic mode, these are the same loop as the default.
_OPTIMIZATIONS = {
    Optimization.MANUAL: "manual optimization: every backward syncs",
    Optimization.MANUAL_NO_SYNC: "manual optimization: only a step's last backward syncs",
}


def write_training(source: Source, cell: Cell) -> None:
    if cell.is_a_pipeline:
        pipelines.write_stages(source, cell)
    with source.definition(f"def train(model, rank{', path, resumed' * cell.resumes})"):
        source.comment(_OPTIMIZATIONS.get(cell.optimization, ""))
        _compile(source, cell)
        (pipelines.write_training if cell.is_a_pipeline else _WRITERS[cell.framework])(source, cell)
        source.write("return model")
