"""What a rank reports of the references that do not come from the run's own gradients."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Mapping

from ..stored import Stored
from . import Event
from .backward import LossReading


@dataclass(frozen=True)
class Recomputed(Event):
    """A backward computed again what the forward of this line had, and the worst value was off by ``error``.

    ``forgets_random_state`` says that the checkpoint was told not to restore it.
    """

    location: str | None
    error: float
    bound: float
    forgets_random_state: bool = False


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
    coarse: bool = False


@dataclass(frozen=True)
class Summed:
    """What this rank put into an all-reduce."""

    location: str | None
    values: tuple[float, ...]


@dataclass(frozen=True)
class Hook:
    """A hook on a parameter has changed its gradient. It ``only_scales`` if it multiplied by one number, or by 0."""

    location: str | None
    only_scales: bool


@dataclass(frozen=True)
class HandedOver(Event):
    """What the script's own code did to the gradients of the step that is beginning.

    They were ``edited`` if it wrote to them after the backward. A ``clip`` is the line of one of torch's, if that
    had a limit or tensors that may depend on the ranks, or was followed by an edit. The step is ``kept`` if this
    rank has saved a sample of it.
    """

    edited: bool = False
    clip: str | None = None
    hook: Hook | None = None
    sums: tuple[Summed, ...] = ()
    kept: bool = False


@dataclass(frozen=True)
class SteppedAlone(Event):
    """One process was given the sample of the step of this ``number``, and handed its optimizer these gradients.

    ``edit`` is the last line that changed a tensor in place on the way.
    """

    number: int
    gradients: Mapping[str, Stored | None]
    losses: tuple[LossReading, ...] = ()
    edit: str | None = None
