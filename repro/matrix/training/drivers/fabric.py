"""Lightning Fabric. It has no automatic mode, so ``automatic`` is the recipe of its docs: ``no_backward_sync``."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, Iterable

from ....core.cell import Cell
from ....core.outcome import Environment
from ....core.resume_axes import Loader
from ..plan import Turn, turns
from . import BASIC_AXES, epochs, features, lightning_setup

if TYPE_CHECKING:
    from ....launch.inside.job import RankContext
    from ..workload import Workload

PACKAGES = ("lightning",)
EXPRESSES = (*BASIC_AXES, "optimizer", "comm_hook", "compile")

unsupported = lightning_setup.unsupported


def imports(environment: Environment) -> tuple[str, ...]:
    return lightning_setup.imports("lightning.fabric", environment)


def _epochs(fabric: Any, model: Any, optimizer: Any, cell: Cell, context: RankContext) -> Iterable[Turn]:
    loader = fabric.setup_dataloaders(epochs.loader(cell, shuffle=cell.shuffle))
    place, file = epochs.Place(), epochs.checkpoint_folder(context) / "state.ckpt"
    stateful = cell.loader is Loader.STATEFUL
    state = {"model": model, "optimizer": optimizer, "place": place}
    if stateful:  # Fabric's wrapper passes no method on
        state["loader"] = loader._dataloader

    def rest() -> Iterable[Any]:
        loader.batch_sampler.sampler.set_epoch(place.epoch)
        return loader if stateful else itertools.islice(loader, place.done, None)

    if file.exists():
        fabric.load(file, state)
    return epochs.turns(cell, place, rest, lambda: fabric.save(file, state))


def train(workload: Workload, cell: Cell, context: RankContext) -> None:
    lightning = lightning_setup.package("lightning.fabric")
    fabric = lightning.Fabric(**lightning_setup.options(lightning, cell, context))
    fabric.launch()
    workload.checkpoint(cell.checkpointing)
    features.compile_losses(workload, cell)
    model, *optimizers = fabric.setup(workload, *features.optimizers(workload.to(context.device), cell))
    features.add_comm_hook(model._forward_module, cell)
    plan = (
        _epochs(fabric, model, optimizers[0], cell, context)
        if cell.resumes
        else turns(cell, context.rank, workload.phases)
    )
    for turn in plan:
        if turn.first:
            optimizers[turn.phase].zero_grad(set_to_none=True)
        for only in range(workload.losses_per_phase):
            with workload.phase(optimizers, turn.phase), fabric.no_backward_sync(model, enabled=not turn.sync):
                fabric.backward(model(turn.batch, turn.phase, only)[0] / cell.accumulate_grad_batches)
        if turn.last:
            optimizers[turn.phase].step()
