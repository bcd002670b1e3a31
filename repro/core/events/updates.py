"""What a rank of a user's script reports around its optimizer steps."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping

from ..stored import Stored
from . import Event


@dataclass(frozen=True)
class Summed:
    """What this rank put into a small all-reduce of the script's own."""

    location: str | None
    values: tuple[float, ...]


@dataclass(frozen=True)
class OwnOptimizer:
    """A class that is not torch's, and the line of its ``step``. It may hold only ``flat`` tensors."""

    name: str
    location: str | None
    flat: bool = False


@dataclass(frozen=True)
class StepBegan(Event):
    """``built`` is the line that built the optimizer. It is ``low_precision`` if its gradients went through 16 bits.

    ``pieces`` are the optimizer's tensors that the model does not compute with, such as flat shards, and ``by_value``
    their gradients. ``collectives``, each with its first line, and ``sums`` are the script's since the last backward.
    """

    location: str | None
    built: str | None
    trainable: tuple[str, ...]
    low_precision: bool = False
    pieces: tuple[str, ...] = ()
    by_value: Mapping[str, Stored] = field(default_factory=dict)
    own_optimizer: OwnOptimizer | None = None
    in_backward: bool = False
    collectives: Mapping[str, str | None] = field(default_factory=dict)
    sums: tuple[Summed, ...] = ()


@dataclass(frozen=True)
class InnerLoopSeen(Event):
    """This line builds an optimizer again and again, for tensors outside DDP."""

    location: str | None


@dataclass(frozen=True)
class Clipped(Event):
    """``after`` is the number of the backward before it, and only its first clip has ``gradients``.

    ``scale`` is the scaler's factor that is still in them, and ``scale_read`` says that the script has asked for it.
    A clip ``by_the_script`` is not a framework's. With a ``given_norm``, its caller has computed the norm.
    """

    after: int
    location: str | None
    limit: float
    scale: float = 1.0
    scale_read: bool = False
    gradients: Mapping[str, Stored] | None = None
    by_value: Mapping[str, Stored] = field(default_factory=dict)
    by_the_script: bool = False
    given_norm: bool = False


@dataclass(frozen=True)
class SchedulerStepped(Event):
    """``end`` is the position at which the schedule has run its course, if that is known."""

    scheduler: int
    location: str | None
    position: int
    end: int | None = None
