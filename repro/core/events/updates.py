"""What a rank of a user's script reports around its optimizer steps."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping

from ..stored import Stored
from . import Event


@dataclass(frozen=True)
class StepBegan(Event):
    """``built`` is the line that built the optimizer. It is ``coarse`` if it trains 16-bit parameters.

    ``collectives`` are the script's own since the last backward, each with its first line.
    """

    location: str | None
    built: str | None
    trainable: tuple[str, ...]
    coarse: bool = False
    sharded: bool = False
    in_backward: bool = False
    collectives: Mapping[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class InnerLoopSeen(Event):
    """This line builds an optimizer again and again, for tensors outside DDP."""

    location: str | None


@dataclass(frozen=True)
class Clipped(Event):
    """``after`` is the number of the backward before it, and only its first clip has ``gradients``.

    ``scale`` is the scaler's factor that is still in them, and ``scale_read`` says that the script has asked for it.
    """

    after: int
    location: str | None
    limit: float
    scale: float = 1.0
    scale_read: bool = False
    gradients: Mapping[str, Stored] | None = None


@dataclass(frozen=True)
class SchedulerStepped(Event):
    """``end`` is the position at which the schedule has run its course, if that is known."""

    scheduler: int
    location: str | None
    position: int
    end: int | None = None
