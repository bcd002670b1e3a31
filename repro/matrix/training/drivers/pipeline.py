"""The raw torch driver's pipelines, as the docs of ``torch.distributed.pipelining`` teach them.

Neighbouring ranks form a pipeline, and ``strategy`` joins each of its stages with the same stage of the others.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from ....core.cell import Cell, Strategy
from ....core.pipeline_axis import MICRO_BATCHES, RANKS_OF_A_PIPELINE
from ....launch.inside.job import RankContext
from .. import plan
from ..graph_workload import Blocks
from ..workload import autocast
from . import features


def _replicated(part: Any, cell: Cell, mesh: Any, device: str) -> Any:
    if cell.replicas == 1:
        return part
    if cell.strategy is not Strategy.DDP:
        return features.shard(part, cell, mesh)
    if not any(parameter.requires_grad for parameter in part.parameters()):  # DDP refuses it, and has nothing to do
        return part
    options = {"process_group": mesh.get_group(), **cell.ddp_options()}
    ddp = DistributedDataParallel(part, None if device == "cpu" else [device], **options)
    features.add_comm_hook(ddp, cell)
    return ddp


class _Part(Blocks):
    """autocast belongs in the forward, and a schedule's step() holds the backward too."""

    def __init__(self, blocks: dict[int, Any], cell: Cell, device: str) -> None:
        super().__init__(blocks)
        self._autocast = cell.precision, device

    def forward(self, x: Any, ids: Any) -> Any:
        with autocast(*self._autocast):
            return super().forward(x, ids)


def _stages(workload: Any, cell: Cell, context: RankContext) -> list[Any]:
    """The workload is left with only this rank's blocks."""
    shape, device = (cell.replicas, RANKS_OF_A_PIPELINE), torch.device(context.device)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicas", "pipeline"))
    blocks, stages = list(workload.model.children()), []
    for number in range(len(blocks)):
        delattr(workload.model, str(number))
    for number in cell.pipeline.stages_of(context.rank % RANKS_OF_A_PIPELINE):
        own = {block: blocks[block] for block in cell.pipeline.blocks_of(number)}
        for block in own:
            workload.model.add_module(str(block), blocks[block])
        module = _replicated(_Part(own, cell, context.device), cell, mesh["replicas"], context.device)
        group = mesh["pipeline"].get_group()
        stages.append(pipelining.PipelineStage(module, number, cell.pipeline.stages, device, group=group))
    return stages


def train(workload: Any, cell: Cell, context: RankContext) -> None:
    def loss(output: Any, target: Any) -> Any:
        return workload.loss(output, target) / cell.accumulate_grad_batches

    stages = _stages(workload.to(context.device), cell, context)
    kind = getattr(pipelining, cell.pipeline.schedule)
    schedule = kind(stages if len(stages) > 1 else stages[0], MICRO_BATCHES, loss_fn=loss)
    (optimizer,) = workload.optimizers()
    for window in range(plan.WINDOWS):
        optimizer.zero_grad(set_to_none=True)
        own = plan.batches_of(cell, window)[context.rank // RANKS_OF_A_PIPELINE :: cell.replicas]
        for start in range(0, len(own), MICRO_BATCHES):
            x, ids, y = map(torch.cat, zip(*map(workload.batch, own[start : start + MICRO_BATCHES])))
            inputs = [x] if stages[0].is_first else []
            schedule.step(*inputs, ids=ids, target=y if stages[-1].is_last else None)
        optimizer.step()
