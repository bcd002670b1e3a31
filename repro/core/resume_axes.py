"""The values of ``resume`` and of the axes that go with it, and their evidence. ``cell.py`` declares the axes."""

from __future__ import annotations

from typing import Any

from .axes import StringEnum
from .observed import Observed

# The save is in the second, since a run that starts again by mistake is right for the first. The third shows whether
# the order goes on as it should.
EPOCHS = 3
STEPS_AN_EPOCH = 4


class Resume(StringEnum):
    NONE = "none"
    MID_EPOCH = "mid_epoch"
    EPOCH_END = "epoch_end"
    LAST_BATCH = "last_batch"  # as a save every so many steps can fall: all is read, and the epoch has not yet ended

    @property
    def steps_before_the_save(self) -> int:
        return STEPS_AN_EPOCH + (STEPS_AN_EPOCH // 2 if self is Resume.MID_EPOCH else STEPS_AN_EPOCH)


def went_on_from_a_save(cell: Any, observed: Observed) -> str:
    """That the new processes loaded it is the comparison's to show, as they begin with other weights."""
    for rank in observed.ranks if cell.resume is not Resume.NONE else ():
        if len(rank.backwards) != EPOCHS * STEPS_AN_EPOCH:
            return f"the run that saved took {len(rank.backwards)} steps, not {EPOCHS} epochs of {STEPS_AN_EPOCH}"
    return ""


class Saving(StringEnum):
    USUAL = "usual"
    DCP = "dcp"


def saved_so(cell: Any, observed: Observed) -> str:
    seen = Saving.DCP if any(name.endswith(".distcp") for name in observed.ranks[0].saved) else Saving.USUAL
    return "" if seen is cell.saving else f"the checkpoint was saved as {seen}, not as {cell.saving}"


class Loader(StringEnum):
    PLAIN = "plain"
    STATEFUL = "stateful"
    ITERABLE = "iterable"
    BY_LENGTH = "by_length"


def read_through_it(cell: Any, observed: Observed) -> str:
    for rank in observed.ranks if cell.resume is not Resume.NONE else ():
        if rank.loader != cell.loader:
            return f"the loader was {rank.loader or 'none'}, not {cell.loader}"
    return ""


def had_those_workers(cell: Any, observed: Observed) -> str:
    for rank in observed.ranks if cell.resume is not Resume.NONE else ():
        if rank.workers != cell.workers:
            return f"the loader had {rank.workers} workers, not {cell.workers}"
    return ""


def shuffled_so(cell: Any, observed: Observed) -> str:
    if cell.resume is Resume.NONE or cell.loader is Loader.BY_LENGTH:
        return ""
    epochs = set()
    for start in range(0, EPOCHS * STEPS_AN_EPOCH, STEPS_AN_EPOCH):
        epochs.add(tuple(rank.samples[start : start + STEPS_AN_EPOCH] for rank in observed.ranks))
    # If two were alike by chance, a resume that repeats one of them would pass.
    return "" if len(epochs) == (EPOCHS if cell.shuffle else 1) else f"{EPOCHS} epochs had {len(epochs)} order(s)"
