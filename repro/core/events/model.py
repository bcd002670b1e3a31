"""What a rank of a user's script reports of its models."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping

from ..stored import Stored
from . import Event


@dataclass(frozen=True)
class Wrapped(Event):
    """DDP was built over a group of this many ``ranks``. ``wrapper`` counts from 1."""

    wrapper: int
    location: str | None
    parameters: tuple[str, ...]
    trainable: tuple[str, ...]
    ranks: int
    ignored: tuple[str, ...] = ()
    find_unused: bool = False
    peers: tuple[int, ...] = ()  # the ranks of that group
    skips_unused: bool = False
    python_reducer: bool = False
    delayed: tuple[str, ...] = ()


@dataclass(frozen=True)
class Unfrozen(Event):
    """A parameter that DDP holds was made trainable."""

    location: str | None


@dataclass(frozen=True)
class Untied(Event):
    """These were one parameter until ``location``, and an optimizer now steps them apart."""

    parameters: tuple[str, ...]
    location: str | None


@dataclass(frozen=True)
class WeightsLoaded(Event):
    location: str | None


@dataclass(frozen=True)
class WeightsUsed(Event):
    """This line evaluates the model, for the first time since a step or a load. Or the script is ``at_the_end``."""

    location: str | None
    weights: Mapping[str, Stored]
    at_the_end: bool = False


@dataclass(frozen=True)
class CommHookRegistered(Event):
    location: str | None


@dataclass(frozen=True)
class OutsiderCalled(Event):
    """A model that neither DDP nor an optimizer holds, such as a teacher, ran for the first loss."""

    location: str | None
    parameters: tuple[str, ...]


@dataclass(frozen=True)
class BuffersHeld(Event):
    """After the first step: the buffers of floats, and those of ``integers``. ``sizes`` are in elements."""

    floats: Mapping[str, Stored]
    integers: Mapping[str, Stored] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class BuffersChanged(Event):
    """After a step: the buffers that are no longer what they were after the first."""

    changed: Mapping[str, Stored]


@dataclass(frozen=True)
class BufferInLoss(Event):
    name: str


@dataclass(frozen=True)
class StackSeen(Event):
    """``versions`` are those of the packages that the script has imported."""

    versions: Mapping[str, str]
    python: str
    backend: str
    device: str
