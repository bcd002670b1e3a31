"""A raw torch loop. It has no automatic mode, so ``automatic`` is the recipe of torch's docs: ``no_sync``."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Iterable

from ....core.cell import Cell, Strategy
from ....core.outcome import Environment
from ..plan import Turn, turns
from . import BASIC_AXES, features, gradient_scaler

if TYPE_CHECKING:
    from ....launch.inside.job import RankContext
    from ..workload import Workload

PACKAGES = ()
_SHARDING = ("strategy", "sharded_units", "reduce_scatter_unused_params")
EXPRESSES = (*BASIC_AXES, *_SHARDING, "optimizer", "comm_hook", "uneven_inputs", "compile", "pipeline", "saving")


def imports(environment: Environment) -> tuple[str, ...]:
    return ()


def unsupported(cell: Cell, environment: Environment) -> str:
    return ""


def _wrap(workload: Workload, cell: Cell, device: str) -> Any:
    from torch.nn.parallel import DistributedDataParallel

    if cell.strategy is not Strategy.DDP:
        return features.shard(workload, cell, features.mesh_of_all_ranks(cell, device))
    return DistributedDataParallel(workload, None if device == "cpu" else [device], **cell.ddp_options())


def train(workload: Workload, cell: Cell, context: RankContext) -> None:
    from ..workload import autocast
    from . import torch_checkpoints

    workload.checkpoint(cell.checkpointing)
    if cell.is_a_pipeline:
        from . import pipeline

        pipeline.train(workload, cell, context)
        return
    features.compile_losses(workload, cell)
    model = _wrap(workload.to(context.device), cell, context.device)
    hook = features.add_comm_hook(model, cell)
    optimizers, scaler = features.optimizers(workload, cell), gradient_scaler(cell, context.device)
    plan: Iterable[Turn] = turns(cell, context.rank, workload.phases)
    if cell.resumes:
        plan = torch_checkpoints.turns(model, optimizers[0], scaler, hook, cell, context)
    with features.joining(model, optimizers, cell):
        for turn in plan:
            optimizer = optimizers[turn.phase]
            if turn.first:
                optimizer.zero_grad(set_to_none=True)
            # DDP arms itself in the forward, so each backward has a forward of its own.
            for only in range(workload.losses_per_phase):
                sync = contextlib.nullcontext() if turn.sync else features.no_sync(model, cell)
                with workload.phase(optimizers, turn.phase), sync:
                    with autocast(cell.precision, context.device):
                        loss = model(turn.batch, turn.phase, only)[0] / cell.accumulate_grad_batches
                    (scaler.scale(loss) if scaler else loss).backward()
            if turn.last and scaler:
                scaler.step(optimizer)
                scaler.update()
            elif turn.last:
                optimizer.step()
