"""What a rank of a user's script reports of the samples and random numbers that the watched batches do not show."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from . import Event
from .data import PassBegan


@dataclass(frozen=True)
class Sample:
    """``index`` is the one in the whole dataset, beneath any subsets. ``content`` is a fingerprint."""

    index: str
    content: str


@dataclass(frozen=True)
class Part:
    """The subset that a loader reads, and its ``share`` of the whole dataset.

    ``members`` are the first of its indices, in a fixed mixed order.
    """

    location: str | None
    share: float
    members: tuple[int, ...]


@dataclass(frozen=True)
class ShareRead(Event):
    """What a pass deals to this rank before its last batch: ``planned`` indices, of which ``distinct`` differ.

    It began after ``step`` optimizer steps, and ``order`` are its first indices. ``samples`` are chosen alike on every
    rank, so that a sample which two ranks hold tends to be among those of both.
    """

    loader: int
    step: int
    planned: int
    distinct: int
    order: tuple[int, ...]
    samples: tuple[Sample, ...]
    part: Part | None = None


class NextEpoch(Enum):
    UNKNOWN = auto()  # the script has set out for it
    DIFFERS = auto()
    REPEATS = auto()
    REPEATS_THOUGH_TOLD = auto()  # although set_epoch was given another epoch
    REPLAYS = auto()  # the script trains on the batches that it has kept
    ENDS_WITH_THE_PASS = auto()  # the script ends when its loader runs out
    ENDS_EARLIER = auto()


@dataclass(frozen=True)
class EpochCompared(Event):
    """How the pass that ``began`` compares with its neighbour: in the ``watched`` steps, or as the script ran on."""

    began: PassBegan
    outcome: NextEpoch
    watched: bool = False


@dataclass(frozen=True)
class WorkersInStep(Event):
    """Two workers of a loader drew the same numbers from this ``generator`` for their first batches."""

    loader: int
    generator: str


@dataclass(frozen=True)
class Evaluated(Event):
    """A model was called without gradients, on an input with this digest."""

    digest: str


@dataclass(frozen=True)
class NoiseDrawn(Event):
    """Random floats, whose first dimension has this many ``rows``."""

    location: str | None
    rows: int
    digest: str


@dataclass(frozen=True)
class Shuffled(Event):
    """The script put ``size`` things in this ``order``. ``pools`` are digests of the arrays of that length at hand."""

    location: str | None
    size: int
    order: str
    pools: tuple[str, ...]
