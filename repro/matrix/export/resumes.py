"""The loader, the save and the load of a cell that resumes, in the loops that are written by hand.

They follow ``training/drivers``. The script knows where it saves, so it keeps no count of epochs in its checkpoint.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...core.cell import Cell, CommHook, Optimizer, Precision
from ...core.resume_axes import EPOCHS, STEPS_AN_EPOCH, Loader, Resume, Saving
from .source import Source, call


@dataclass(frozen=True)
class Checkpoint:
    """How a framework spells it. ``rest`` is what is left of ``loader`` after ``done`` micro-batches."""

    save: Sequence[str]
    load: Sequence[str]
    rest: str
    set_epoch: str = ""


def loader(source: Source, cell: Cell, order: str, stateful: bool = True) -> str:
    kind = "DataLoader"
    if cell.loader is Loader.STATEFUL and stateful:
        kind = "StatefulDataLoader"
        source.needs("from torchdata.stateful_dataloader import StatefulDataLoader")
    else:
        source.needs("from torch.utils.data import DataLoader")
    return call(kind, "SAMPLES", order, f"num_workers={cell.workers}" * bool(cell.workers))


def distributed_sampler(source: Source, cell: Cell) -> str:
    if cell.loader is Loader.STATEFUL:
        source.needs("from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler")
        return f"sampler=StatefulDistributedSampler(SAMPLES, shuffle={cell.shuffle})"
    source.needs("from torch.utils.data import DistributedSampler")
    return f"sampler=DistributedSampler(SAMPLES, shuffle={cell.shuffle})"


def _skipping(source: Source, cell: Cell) -> str:
    if cell.loader is Loader.STATEFUL:
        return "loader"
    source.needs("import itertools")
    return "itertools.islice(loader, done, None)"


def of_torch(source: Source, cell: Cell, model: str) -> Checkpoint:
    source.write(f"loader = {loader(source, cell, distributed_sampler(source, cell))}")
    parts = [*["scaler"] * (cell.precision is Precision.FP16), *["loader"] * (cell.loader is Loader.STATEFUL)]
    save, load = [], []
    if cell.saving is Saving.DCP:
        source.needs("import torch.distributed.checkpoint as dcp")
        source.needs("from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict")
        state = f'dict(zip(("model", "optimizer"), get_state_dict({model}, optimizer)))'
        save.append(f"dcp.save({state}, checkpoint_id=path)")
        load += [f"state = {state}", "dcp.load(state, checkpoint_id=path)"]
        load.append(
            f'set_state_dict({model}, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])'
        )
    else:
        parts = [model, "optimizer", *parts]
    own, zero = 'f"{path}{rank}"', cell.optimizer is Optimizer.ZERO
    if parts:
        source.write(f"parts = [{', '.join(parts)}]")
        saving = f"torch.save([part.state_dict() for part in parts], {own})"
        if zero:  # it gives its state only on the rank that has just gathered it
            save += ["for to in range(RANKS):", "    optimizer.consolidate_state_dict(to)", "    if to == rank:"]
        save.append("        " * zero + saving)
        load += [
            f"for part, state in zip(parts, torch.load({own}, weights_only=False)):",
            "    part.load_state_dict(state)",
        ]
    if cell.comm_hook is CommHook.POWER_SGD:
        save.append('torch.save(hook, f"{path}-hook{rank}")')
        load.append('hook.__setstate__(torch.load(f"{path}-hook{rank}", weights_only=False).__getstate__())')
    return Checkpoint(save, load, _skipping(source, cell), "loader.sampler.set_epoch(epoch)")


def of_fabric(source: Source, cell: Cell) -> Checkpoint:
    source.write(f"loader = fabric.setup_dataloaders({loader(source, cell, f'shuffle={cell.shuffle}')})")
    stateful = ', "loader": loader._dataloader' * (cell.loader is Loader.STATEFUL)
    source.write(f'state = {{"model": wrapped, "optimizer": optimizer{stateful}}}')
    set_epoch = "loader.batch_sampler.sampler.set_epoch(epoch)"
    return Checkpoint(["fabric.save(path, state)"], ["fabric.load(path, state)"], _skipping(source, cell), set_epoch)


def of_accelerate(source: Source, cell: Cell) -> Checkpoint:
    source.write(f"loader = accelerator.prepare({loader(source, cell, f'shuffle={cell.shuffle}', stateful=False)})")
    rest = "accelerator.skip_first_batches(loader, done) if done else loader"
    if cell.loader is Loader.STATEFUL:
        rest = "loader if done < len(loader) else ()"
    return Checkpoint(["accelerator.save_state(path)"], ["accelerator.load_state(path)"], rest)


def write_epochs(source: Source, cell: Cell, checkpoint: Checkpoint, write_a_micro_batch: Callable[[], None]) -> None:
    """That one has ``sample`` and its ``index`` in the epoch."""
    at_the_end = cell.resume is Resume.EPOCH_END
    done = (cell.resume.steps_before_the_save - STEPS_AN_EPOCH) * cell.accumulate_grad_batches
    source.write(f"first, done = {(2, 0) if at_the_end else (1, done)} if resumed else (0, 0)")
    with source.block("if resumed"):
        source.write(*checkpoint.load)
    with source.block(f"for epoch in range(first, {EPOCHS})"):
        source.write(*filter(None, [checkpoint.set_epoch]))
        with source.block(f"for index, sample in enumerate({checkpoint.rest}, done)"):
            write_a_micro_batch()
            if not at_the_end:
                with source.block(f"if (epoch, index + 1) == (1, {done})"):
                    source.write(*checkpoint.save)
        source.write("done = 0")
        if at_the_end:
            with source.block("if epoch == 1"):
                source.write(*checkpoint.save)
