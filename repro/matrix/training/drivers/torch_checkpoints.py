"""How the raw torch driver saves and loads: a file for each rank, or torch's distributed checkpoint."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any, Iterable, Iterator

import torch
import torch.distributed as dist

from ....core.cell import Cell, Optimizer
from ....core.resume_axes import Loader, Saving
from ....launch.inside.job import RankContext
from ..plan import Turn
from . import epochs


def _whole_state(optimizer: Any, cell: Cell) -> Any:
    """ZeRO gives its state only on the rank that has just gathered it."""
    if cell.optimizer is not Optimizer.ZERO:
        return optimizer.state_dict()
    state = None
    for rank in range(cell.world_size):
        optimizer.consolidate_state_dict(to=rank)
        state = optimizer.state_dict() if rank == dist.get_rank() else state
    return state


def _save_distributed(model: Any, optimizer: Any, folder: Path) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=folder)


def _load_distributed(model: Any, optimizer: Any, folder: Path) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def turns(model: Any, optimizer: Any, scaler: Any, hook: Any, cell: Cell, context: RankContext) -> Iterator[Turn]:
    """``hook`` is the state of the comm hook. It and the loader's differ by rank, so each rank saves its own."""
    sampler, place, folder = epochs.distributed_sampler(cell), epochs.Place(), epochs.checkpoint_folder(context)
    loader, file = epochs.loader(cell, sampler=sampler), folder / f"rank{context.rank}.pt"
    stateful, distributed = cell.loader is Loader.STATEFUL, cell.saving is Saving.DCP
    parts = {"place": place, "scaler": scaler, "loader": loader if stateful else None}
    parts = {name: part for name, part in parts.items() if part is not None}

    def save() -> None:
        folder.mkdir(exist_ok=True)
        state = {name: part.state_dict() for name, part in parts.items()}
        if distributed:
            _save_distributed(model, optimizer, folder)
        else:
            state.update(model=model.state_dict(), optimizer=_whole_state(optimizer, cell))
        torch.save({**state, "hook": hook}, file)
        dist.barrier()

    def rest() -> Iterable[Any]:
        sampler.set_epoch(place.epoch)
        return loader if stateful else itertools.islice(loader, place.done, None)

    if file.exists():
        state = torch.load(file, weights_only=False)
        if distributed:
            _load_distributed(model, optimizer, folder)
        else:
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
        for name, part in parts.items():
            part.load_state_dict(state[name])
        if hook:
            hook.__setstate__(state["hook"].__getstate__())
    return epochs.turns(cell, place, rest, save)
