"""The body of ``train(model, rank)`` in each framework. Each follows its driver in ``training/drivers``."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from ...core.cell import (
    Cell,
    CommHook,
    Compile,
    Framework,
    Optimization,
    Optimizer,
    Precision,
    ShardedUnits,
    Strategy,
    UnevenInputs,
)
from . import loops
from .loops import Dialect
from .models import RECIPES
from .source import Source, call, keywords

_SCALER = 'torch.amp.GradScaler("cpu", init_scale=1024)'


def _compile(source: Source, cell: Cell) -> None:
    if cell.compile is not Compile.NONE:
        source.needs("import torch._dynamo")
        if cell.compile is Compile.PYTHON_REDUCER:
            source.write('torch._dynamo.config.optimize_ddp = "python_reducer"')
        source.write('model.compile(backend="aot_eager")')


def _add_comm_hook(source: Source, cell: Cell, ddp: str) -> None:
    if cell.comm_hook is not CommHook.NONE:
        source.needs(f"from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import {cell.comm_hook}_hook")
        source.write(f"{ddp}.register_comm_hook(None, {cell.comm_hook}_hook)")


def _shard(source: Source, cell: Cell) -> Dialect:
    in_bf16, hybrid = cell.precision is Precision.BF16, cell.strategy is Strategy.HSDP
    source.needs("from torch.distributed.device_mesh import init_device_mesh")
    source.needs(f"from torch.distributed.fsdp import {'MixedPrecisionPolicy, ' * in_bf16}fully_shard")
    shape = '(RANKS // 2, 2), mesh_dim_names=("replicate", "shard")' if hybrid else "(RANKS,)"
    source.write(f'mesh = init_device_mesh("cpu", {shape})')
    options = "mesh=mesh" + ", mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)" * in_bf16
    if cell.sharded_units is ShardedUnits.LAYER:
        # A tied weight must stay in one unit.
        layers = '[layer for layer in model.modules() if hasattr(layer, "weight")]'
        with source.block(f"for layer in {'[model.input]' if cell.workload == 'tied' else layers}"):
            source.write(call("fully_shard", "layer", options))
    source.write(call("fully_shard", "model", options))
    if cell.reduce_scatter_unused_params:
        source.write("model.set_reduce_scatter_unused_params(True)")
    return Dialect("model", require_sync="model.set_requires_" + ("all_reduce" if hybrid else "gradient_sync"))


def _torch(source: Source, cell: Cell) -> None:
    if cell.strategy is Strategy.DDP:
        source.write("wrapped = " + call("nn.parallel.DistributedDataParallel", "model", *keywords(cell.ddp_options())))
        _add_comm_hook(source, cell, "wrapped")
        dialect = Dialect()
    else:
        dialect = _shard(source, cell)
    optimizers = loops.write_optimizers(source, cell)
    if cell.precision is Precision.FP16:
        source.write(f"scaler = {_SCALER}")
        step = "scaler.step(optimizer)", "scaler.update()"
        dialect = dataclasses.replace(dialect, backward="scaler.scale({loss}).backward()", step=step)
    if cell.joins:
        source.needs("from torch.distributed.algorithms.join import Join")
    joinables = f"[wrapped, {optimizers}]" if cell.optimizer is Optimizer.ZERO else "[wrapped]"
    divisor = "divide_by_initial_world_size=False" * (cell.uneven_inputs is UnevenInputs.JOIN_ACTIVE)
    with source.block("with " + call("Join", joinables, divisor), cell.joins):
        loops.write_loop(source, cell, dataclasses.replace(dialect, autocasts=True))


def _lightning_options(source: Source, cell: Cell, package: str) -> list[str]:
    source.needs("import lightning as L", f"from lightning.{package}.strategies import DDPStrategy")
    source.write("strategy = " + call("DDPStrategy", *keywords(cell.ddp_options())))
    options = ['accelerator="cpu"', "devices=RANKS", "strategy=strategy"]
    if cell.precision is Precision.FP16:
        source.needs(f"from lightning.{package}.plugins import MixedPrecision")
        source.write(f'fp16 = MixedPrecision("16-mixed", "cpu", {_SCALER})  # the flag would give bf16 on CPU')
        return [*options, "plugins=fp16"]
    return [*options, 'precision="bf16-mixed"' * (cell.precision is Precision.BF16)]


def _fabric(source: Source, cell: Cell) -> None:
    source.write("fabric = " + call("L.Fabric", *_lightning_options(source, cell, "fabric")), "fabric.launch()")
    optimizers = loops.write_optimizers(source, cell)
    source.write(f"wrapped, {optimizers} = fabric.setup(model, {optimizers})")
    _add_comm_hook(source, cell, "wrapped._forward_module")
    loops.write_loop(
        source, cell, Dialect(backward="fabric.backward({loss})", no_sync="fabric.no_backward_sync(wrapped)")
    )


def _manual_training_step(source: Source, cell: Cell) -> None:
    dialect = Dialect("model", "self.manual_backward({loss})", no_sync="self.trainer.model.no_sync()")
    if len(RECIPES[cell.workload].networks) > 1:  # it trains both networks, so it takes a whole window
        source.write("optimizers = self.optimizers()")
        with loops.each_optimizer(source, cell, dialect.step), loops.each_micro_batch(source, cell):
            loops.write_backwards(source, cell, dialect)
        return
    loops.write_backwards(source, cell, dialect)
    with source.block("if index % ACCUMULATE == ACCUMULATE - 1", cell.accumulate_grad_batches > 1):
        source.write("self.optimizers().step()", "self.optimizers().zero_grad()")


def _lightning(source: Source, cell: Cell) -> None:
    automatic, accumulates = cell.optimization is Optimization.AUTOMATIC, cell.accumulate_grad_batches > 1
    by_window = len(RECIPES[cell.workload].networks) > 1 or not accumulates
    number = "step" if by_window else "index"
    loops.write_networks(source, cell)
    with source.block("class Task(L.LightningModule)"):
        with source.block("def configure_optimizers(self)"):
            source.write(f"return {loops.optimizers(source, cell, sharded=True)}")
        if cell.comm_hook is not CommHook.NONE:
            with source.definition("def on_train_start(self)"):
                _add_comm_hook(source, cell, "self.trainer.model")
        with source.definition(f"def training_step(self, _, {number})"):
            if automatic:
                source.write(f"return model(*batch({number}, rank))")
            else:
                _manual_training_step(source, cell)
    source.write("", "task = Task()", "task.model = model", *["task.automatic_optimization = False"] * (not automatic))
    options = _lightning_options(source, cell, "pytorch")
    source.write("trainer = " + call("L.Trainer", *options, "max_epochs=1", "barebones=True"))
    if automatic and accumulates:
        source.write("trainer.accumulate_grad_batches = ACCUMULATE")
    source.write(f"trainer.fit(task, range({'STEPS' if by_window else loops.micro_batches(cell)}))")


def _accelerate(source: Source, cell: Cell) -> None:
    automatic = cell.optimization is Optimization.AUTOMATIC
    source.needs("from accelerate import Accelerator, DistributedDataParallelKwargs")
    source.write("ddp = " + call("DistributedDataParallelKwargs", *keywords(cell.ddp_options())))
    precision = 'mixed_precision="bf16"' * (cell.precision is Precision.BF16)
    accumulation = "gradient_accumulation_steps=ACCUMULATE" * (automatic and cell.accumulate_grad_batches > 1)
    source.write("accelerator = " + call("Accelerator", "cpu=True", precision, accumulation, "kwargs_handlers=[ddp]"))
    optimizers = loops.write_optimizers(source, cell)
    source.write(f"wrapped, {optimizers} = accelerator.prepare(model, {optimizers})")
    _add_comm_hook(source, cell, "wrapped")
    if not automatic:
        dialect = Dialect(backward="accelerator.backward({loss})", no_sync="accelerator.no_sync(wrapped)")
        loops.write_loop(source, cell, dialect)
        return
    with source.block(f"for index in range({loops.micro_batches(cell)})"):  # noqa: SIM117
        with source.block("with accelerator.accumulate(wrapped)"):
            source.write("accelerator.backward(wrapped(*batch(index, rank)))", "optimizer.step()")
            source.write("optimizer.zero_grad()")


def _stock_rows(source: Source, cell: Cell) -> None:
    """The Trainer gets the stock model and its own loss, since how it scales that is part of the cell."""
    source.needs("from torch.utils.data import SequentialSampler")
    with source.block("class Task(Trainer)"), source.block("def _get_train_sampler(self, *_)"):
        source.write("return SequentialSampler(rows)")
    source.write(
        "",
        f"batches = [batch(*divmod(turn, RANKS)) for turn in range({loops.micro_batches(cell)} * RANKS)]",
        'rows = [{"input_ids": x, "labels": y} for each in batches for x, y in zip(*each)]',
    )


def _numbered_rows(source: Source, cell: Cell) -> None:
    with source.block("class Task(Trainer)"), source.block("def compute_loss(self, model, inputs, **_)"):
        source.write("return model(*batch(next(indices), rank))")
    source.write(
        "",
        f'indices, rows = iter(range({loops.micro_batches(cell)})), [{{"x": 0}}] * {loops.micro_batches(cell)} * RANKS',
    )


def _hf_trainer(source: Source, cell: Cell) -> None:
    source.needs("from transformers import Trainer, TrainingArguments")
    stock = cell.workload == "bert"
    (_stock_rows if stock else _numbered_rows)(source, cell)
    trained, size = ("model.bert", 4) if stock else ("model", 1)
    options = {"find_unused_parameters": False, **cell.ddp_options()}
    as_views = options.pop("gradient_as_bucket_view", False)
    with source.block("with tempfile.TemporaryDirectory() as folder"):
        source.write(
            "arguments = TrainingArguments(",
            f'    folder, use_cpu=True, ddp_backend="gloo", per_device_train_batch_size={size}, num_train_epochs=1,',
            '    lr_scheduler_type="constant", max_grad_norm=0, save_strategy="no", report_to="none",',
        )
        chosen = [f"ddp_{keyword}" for keyword in keywords(options)]
        chosen += ["gradient_accumulation_steps=ACCUMULATE"] * (cell.accumulate_grad_batches > 1)
        source.write(f"    {', '.join([*chosen, *['bf16=True'] * (cell.precision is Precision.BF16)])},", ")")
        loops.write_optimizers(source, cell)
        source.write(f"trainer = Task({trained}, arguments, train_dataset=rows, optimizers=(optimizer, None))")
        if as_views:
            source.write("trainer.accelerator.ddp_handler.gradient_as_bucket_view = True")
        source.write("trainer.train()")


_WRITERS: Mapping[Framework, Callable[[Source, Cell], None]] = {
    Framework.TORCH: _torch,
    Framework.FABRIC: _fabric,
    Framework.LIGHTNING: _lightning,
    Framework.ACCELERATE: _accelerate,
    Framework.HF_TRAINER: _hf_trainer,
}


def write_training(source: Source, cell: Cell) -> None:
    with source.definition("def train(model, rank)"):
        _compile(source, cell)
        _WRITERS[cell.framework](source, cell)
        source.write("return model")
