"""What a rank of a user's script reports of the samples and random numbers that the watched batches do not show."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from . import Event


@dataclass(frozen=True)
class Sample:
    """``index`` is the one in the whole dataset, beneath any subsets. ``content`` is a fingerprint."""

    index: int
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
class PassSurveyed(Event):
    """All that a pass has dealt or will deal to this rank: ``planned`` indices, of which ``distinct`` differ.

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
    REPEATS = auto()
    DIFFERS = auto()
    NEVER_COMES = auto()


@dataclass(frozen=True)
class LookedAhead(Event):
    """The script ran on, unwatched, towards this loader's next epoch. Without an ``outcome`` it has only set out."""

    loader: int
    outcome: NextEpoch | None = None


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
