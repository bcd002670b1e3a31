"""What a rank reports of the references that do not come from the run's own gradients."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from . import Event


class Compared(Enum):
    """Which values of a recomputed block. Only its result is sure to reach the gradient."""

    RESULT = auto()
    LAYER = auto()  # the output of a layer that got the same input
    OTHER = auto()  # a saved tensor, or what may be the result
    NOTHING = auto()


@dataclass(frozen=True)
class Recomputed(Event):
    """A backward computed again what the forward of this line had, and the worst value was off by ``error``.

    ``forgets_random_state`` says that the checkpoint was told not to restore it.
    """

    location: str | None
    error: float
    bound: float
    forgets_random_state: bool = False
    compared: Compared = Compared.RESULT


@dataclass(frozen=True)
class LeftCheckpoint(Event):
    """A value that a reentrant checkpoint computed but did not return, and so has no gradient, shapes the loss."""

    location: str | None


class Proof(Enum):
    """What a compiled graph's gradient was compared with."""

    EAGER = auto()
    FINITE_DIFFERENCE = auto()
    NOTHING = auto()


@dataclass(frozen=True)
class GraphChecked(Event):
    """A graph of ``torch.compile`` that has a gradient. ``obstacle`` says why it was compared with nothing."""

    location: str | None
    proof: Proof
    error: float = 0.0
    bound: float = 0.0
    obstacle: str = ""


@dataclass(frozen=True)
class CompileUsed(Event):
    """Calls are hidden from the watcher. Or they would be, were the compiler not ``switched_off`` by that variable."""

    location: str | None
    switched_off: str = ""


@dataclass(frozen=True)
class FirstLoss(Event):
    """As the first backward begins: a digest of the random generators, and whether any layer has run in 16 bits."""

    random_state: str
    low_precision: bool = False
