"""What the drivers share in a cell that resumes: its data, and a hand-written loop over its epochs.

A sample is the number of one of the workload's batches. Both runs of such a cell are the same program, which saves at
one step and goes on, or loads that save if it is there.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator

from ....core.cell import Cell
from ....core.resume_axes import EPOCHS, STEPS_AN_EPOCH, Loader, Resume
from .. import plan

if TYPE_CHECKING:
    from ....launch.inside.job import RankContext


def checkpoint_folder(context: RankContext) -> Path:
    return Path(context.folder, "checkpoint")


def samples(cell: Cell) -> list[int]:
    return list(range(STEPS_AN_EPOCH * cell.batches_a_step))


def loader(cell: Cell, **options: Any) -> Any:
    if cell.loader is Loader.STATEFUL:
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(samples(cell), num_workers=cell.workers, **options)
    from torch.utils.data import DataLoader

    return DataLoader(samples(cell), num_workers=cell.workers, **options)


def distributed_sampler(cell: Cell) -> Any:
    if cell.loader is Loader.STATEFUL:
        from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

        return StatefulDistributedSampler(samples(cell), shuffle=cell.shuffle)
    from torch.utils.data import DistributedSampler

    return DistributedSampler(samples(cell), shuffle=cell.shuffle)


class Place:
    """How far the loop is: its epoch, and the micro-batches of it that this rank has ``done``.

    It is no dataclass, because Fabric would load into a copy of one.
    """

    def __init__(self) -> None:
        self.epoch = self.done = 0

    def state_dict(self) -> dict[str, int]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, int]) -> None:
        vars(self).update(state)


def turns(cell: Cell, place: Place, rest: Callable[[], Iterable[Any]], save: Callable[[], None]) -> Iterator[plan.Turn]:
    """``rest()`` gives the samples of the epoch from ``place`` on. ``save()`` is called after the optimizer's step."""
    before_the_save = cell.resume.steps_before_the_save * cell.accumulate_grad_batches
    an_epoch = STEPS_AN_EPOCH * cell.accumulate_grad_batches

    def is_due() -> bool:
        return place.epoch * an_epoch + place.done == before_the_save

    while place.epoch < EPOCHS:
        for sample in rest():
            yield plan.turn(cell, int(sample), place.done)
            place.done += 1
            if is_due() and cell.resume is not Resume.EPOCH_END:
                save()
        place.epoch, place.done = place.epoch + 1, 0
        if is_due() and cell.resume is Resume.EPOCH_END:
            save()
