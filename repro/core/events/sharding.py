"""What a rank of a user's script reports of parameters that it does not hold whole."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

from ..stored import Stored
from . import Event


@dataclass(frozen=True)
class Sharded(Event):
    """The records of these parameters are of this rank's shards, and add up to the whole over the ranks ``copy``.

    ``copy`` is empty under a strategy that cannot be read. ``peers`` are the ranks that average their gradients with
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
class ShardsUpdated(Event):
    """An optimizer of a class that is not torch's has taken the step of this ``number`` on shards.

    It was ``silent`` if it called no collective, and ``random`` if it drew from torch's generators.
    """

    number: int
    optimizer: str
    location: str | None
    silent: bool = True
    random: bool = False
