"""What a rank of a user's script reports of parameters that it does not hold whole."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

from ..stored import Stored
from . import Event


@dataclass(frozen=True)
class Sharded(Event):
    """The records of these parameters are of this rank's shards, and add up to the whole over the ranks ``copy``.

    ``copy`` is empty if an element's index is not known. ``peers`` are the ranks that average their gradients with
    this one, where that is known. With ``zeros_for_unused``, a parameter that no rank has used gets a gradient.
    """

    parameters: tuple[str, ...]
    copy: tuple[int, ...]
    peers: tuple[int, ...]
    zeros_for_unused: bool = False


@dataclass(frozen=True)
class SteppedEarly(Event):
    """The optimizer is about to step, and FSDP still holds back gradients of these parameters.

    They are ``reduced`` if only HSDP's all-reduce between the copies is missing.
    """

    parameters: tuple[str, ...]
    reduced: bool


@dataclass(frozen=True)
class ShardsAtStart(Event):
    """Before the first step: this rank's shard of each matrix whose rows differ, recorded as if it were a whole."""

    shards: Mapping[str, Stored]


@dataclass(frozen=True)
class Sliced(Event):
    """The model computes with this parameter as a DTensor. Ranks at the same ``position`` hold the same slice."""

    parameter: str
    position: tuple[int, ...]


@dataclass(frozen=True)
class Embedding(Event):
    """The parameter is a table of embeddings, which the last stage of a pipeline may hold too."""

    parameter: str


@dataclass(frozen=True)
class Exchanged(Event):
    """Values of the forward with so many ``dimensions`` cross ranks, in a collective or to and from one ``peer``."""

    collective: str
    dimensions: int = 0
    peer: int | None = None
    by_dtensor: bool = False


@dataclass(frozen=True)
class CrossedStages(Event):
    """A backward has ``computed`` this gradient of an activation from another rank, or was started with it."""

    activation: str  # a digest
    gradient: Stored
    computed: bool
    location: str | None


@dataclass(frozen=True)
class StandsFor(Event):
    """The model computes with this tensor, and optimizers hold those ``pieces`` in its place, where that is known."""

    parameter: str
    pieces: tuple[str, ...]
