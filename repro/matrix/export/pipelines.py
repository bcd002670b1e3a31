"""The body of ``train(model, rank)`` for a pipeline. It follows ``training/drivers/pipeline.py``."""

from __future__ import annotations

from ...core.cell import Cell, Precision, Strategy
from ...core.pipeline_axis import BLOCKS, MICRO_BATCHES, RANKS_OF_A_PIPELINE
from ..training.graph_source import frozen_blocks
from . import loops, wrappers
from .source import Source, call


def write_stages(source: Source, cell: Cell) -> None:
    """``Stage``, and ``parts(model, rank)``, which gives a rank's stages by their numbers."""
    with source.definition("class Stage(nn.Sequential)"), source.block("def forward(self, x, ids)"):
        in_bf16 = cell.precision is Precision.BF16
        with source.block('with torch.autocast("cpu", torch.bfloat16)', in_bf16), source.block("for block in self"):
            source.write("x = block(x, ids)")
        source.write("return x")
    numbers, size = (
        [cell.pipeline.stages_of(rank) for rank in range(RANKS_OF_A_PIPELINE)],
        BLOCKS // cell.pipeline.stages,
    )
    blocks = "model.blocks[n]" if size == 1 else f"*model.blocks[{size} * n : {size} * n + {size}]"
    with source.definition("def parts(model, rank)"):
        source.write(f"return {{n: Stage({blocks}) for n in {numbers}[rank % 2]}}")


def write_training(source: Source, cell: Cell) -> None:
    source.needs("from torch.distributed.device_mesh import init_device_mesh")
    source.needs(f"from torch.distributed.pipelining import PipelineStage, {cell.pipeline.schedule}")
    source.write('mesh = init_device_mesh("cpu", (REPLICAS, 2), mesh_dim_names=("dp", "pp"))', "stages = []")
    with source.block("for n, part in parts(model, rank).items()"):
        if cell.strategy is not Strategy.DDP:
            wrappers.shard(source, cell, "part", 'mesh["dp"]')
        elif cell.replicas > 1:
            with source.block("if n > 0", bool(frozen_blocks(cell))):  # DDP refuses a stage that is frozen whole
                source.write("part = " + wrappers.ddp(cell, "part", 'process_group=mesh["dp"].get_group()'))
                wrappers.add_comm_hook(source, cell, "part", "part.process_group")
        group = 'group=mesh["pp"].get_group()'
        source.write(f'stages.append(PipelineStage(part, n, {cell.pipeline.stages}, torch.device("cpu"), {group}))')
    accumulates = cell.accumulate_grad_batches > 1
    loss = "loss_fn=lambda output, y: mse_loss(output.float(), y)" + " / ACCUMULATE" * accumulates
    stages = "stages" if cell.pipeline.stages > RANKS_OF_A_PIPELINE else "stages[0]"
    source.write("schedule = " + call(cell.pipeline.schedule, stages, str(MICRO_BATCHES), loss))
    loops.write_optimizers(source, cell)
    with source.block("for step in range(STEPS)"), loops.each_optimizer(source, cell, loops.Dialect.step):  # noqa: SIM117
        with loops.each_micro_batch(source, cell):
            source.write(
                f"x, ids, y = batch({'index' if accumulates else 'step'}, rank // 2)",
                "schedule.step(*[x] * stages[0].is_first, ids=ids, target=y if stages[-1].is_last else None)",
            )
