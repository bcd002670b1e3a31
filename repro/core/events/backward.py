"""What a rank of a user's script reports of each backward. A ``location`` is the user's own ``file:line``."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Mapping

from ..stored import Stored
from . import Event


@dataclass(frozen=True)
class Term:
    """A sum or a mean in the loss. ``gradient`` is what it is multiplied by, without the scaler's factor.

    ``inside`` is a normaliser that was applied before the reduction, and ``divided`` the part of the multiplier that
    was written as a division. It is not ``certain`` to be a term if the multiplier is itself trained, and may depend
    on the batch. A ``low_precision`` one was computed in 16 bits.
    """

    kind: str
    mean: bool
    count: float
    inside: float = 1.0
    gradient: float = 0.0
    location: str | None = None
    certain: bool = True
    divided: float = 1.0
    low_precision: bool = False

    @property
    def weight(self) -> float:
        """Of one item."""
        return self.gradient * self.inside / (self.count if self.mean and self.count else 1)


@dataclass(frozen=True)
class LossReading:
    """What the autograd graph shows of a loss.

    ``factors`` are the constants that multiply all of it, outermost first, and ``divisors`` the inverses of those that
    were written as a division. ``constants`` also has those that multiply a part. It is ``coupled`` if a part is no
    sum over items: a ratio or a root of sums, or code that cannot be read.
    """

    terms: tuple[Term, ...] = ()
    factors: tuple[float, ...] = ()
    divisors: tuple[float, ...] = ()
    constants: tuple[float, ...] = ()
    coupled: bool = False

    @property
    def leading(self) -> Term | None:
        return max(self.terms, key=lambda term: term.gradient, default=None)


@dataclass(frozen=True)
class ModuleInput:
    """``digest`` is empty if every tensor of the input had a gradient, and so none was a sample."""

    digest: str
    rows: int
    location: str | None = None


@dataclass(frozen=True)
class Modes:
    """The layers with dropout or BatchNorm, in the models that ran: those in training mode, and those in eval mode.

    ``switched_off`` is the line of the last change of any mode, if that was to eval. ``evaluated`` are those of
    ``off`` whose model has run since, in eval mode and without gradients.
    """

    on: tuple[str, ...] = ()
    off: tuple[str, ...] = ()
    switched_off: str | None = None
    evaluated: tuple[str, ...] = ()


@dataclass(frozen=True)
class Feed:
    """What went into the model since the last backward, and from which loader."""

    inputs: tuple[ModuleInput, ...] = ()
    first_layer: ModuleInput | None = None
    loader: int | None = None
    modes: Modes = Modes()

    @property
    def rows(self) -> int:
        return self.inputs[0].rows if self.inputs else 0

    @property
    def location(self) -> str | None:
        return self.inputs[0].location if self.inputs else None


class Expecting(Enum):
    """What a DDP wrapper's reducer expects of the next backward."""

    NOTHING = auto()  # no forward has gone through the wrapper
    SYNC = auto()
    NO_SYNC = auto()
    SPENT = auto()  # the last forward has had its backward


@dataclass(frozen=True)
class WrapperState:
    """A DDP wrapper as a backward found it. It is ``inside`` if the wrapper's forward had not yet returned.

    ``forward`` is the line of its last forward, and ``bypass`` that of a call of its module that went round it.
    """

    expecting: Expecting
    inside: bool = False
    forward: str | None = None
    bypass: str | None = None
    static_graph: bool = False


class Caller(Enum):
    """A framework's function that led to a backward."""

    LIGHTNING_MANUAL_BACKWARD = auto()
    LIGHTNING_TRAINING_STEP = auto()
    TRAINER_TRAINING_STEP = auto()
    OTHER_FRAMEWORK = auto()


@dataclass(frozen=True, eq=False)
class BackwardRan(Event):
    """``own`` came from this rank's samples. ``carried`` and ``after`` are the gradients held before and after.

    All three still have the factor ``scale`` of a gradient scaler. ``number`` counts from 1. ``wrappers`` are those
    that it reached, by number. Two backwards are equal only if they are the same one.

    Where optimizers hold pieces in place of the model's tensors, ``own_by_value`` and ``weights`` are of the model's,
    and ``after_by_value`` is of the pieces.
    """

    number: int
    location: str | None
    own: Mapping[str, Stored]
    after: Mapping[str, Stored]
    carried: Mapping[str, Stored] = field(default_factory=dict)
    own_by_value: Mapping[str, Stored] = field(default_factory=dict)
    after_by_value: Mapping[str, Stored] = field(default_factory=dict)
    weights: Mapping[str, Stored] = field(default_factory=dict)
    loss: LossReading = LossReading()
    feed: Feed = Feed()
    wrappers: Mapping[int, WrapperState] = field(default_factory=dict)
    callers: tuple[Caller, ...] = ()
    optimizers: int = 1
    scale: float = 1.0
    held_back: tuple[str, ...] = ()  # carried too, but by FSDP and outside ``.grad``
    promised_divisor: int = 1  # the number of micro-batches that accelerate or Lightning was told to accumulate

    @property
    def loss_location(self) -> str | None:
        leading = self.loss.leading
        return (leading and leading.location) or self.location


@dataclass(frozen=True)
class TrainerSeen(Event):
    """The HF Trainer, at the first backward. It has an ``own_loss`` if the script or a library computes that for it.

    If it ``counts`` the step's items, it takes the loss for a share of the step, unless told that it ``divides``.
    """

    own_loss: bool
    counts: bool
    averages_tokens: bool
    divides: bool = False


@dataclass(frozen=True)
class GradientDropped(Event):
    """A backward came through the result of a collective that sends no gradient to the other ranks.

    It is ``scaled`` if a hand-written backward multiplied its own share by the number of ranks, or may have.
    """

    collective: str
    location: str | None
    scalar: bool = False
    scaled: bool = False


@dataclass(frozen=True)
class CutOff(Event):
    """A layer that has had no gradient so far shapes the loss, or runs in a reentrant ``checkpoint``."""

    parameters: tuple[str, ...]
    location: str | None
    checkpoint: bool = False


@dataclass(frozen=True)
class GatherInLoss(Event):
    """Features that this line gathers from all ranks shape the loss."""

    location: str | None


@dataclass(frozen=True)
class GradientHooked(Event):
    """A hook that is written at this line gets the rank's own gradient of the parameter."""

    parameter: str
    location: str | None


@dataclass(frozen=True)
class SparseGradient(Event):
    parameter: str
