"""What the ``check`` on one node of a job tells those on the others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

from . import Event
from .process import End, Pulse


@dataclass(frozen=True)
class NodeState(Event):
    """At one look. ``ranks`` are all that have joined, and ``running`` has the pulses of those that have not ended.

    ``status`` is the command's exit status, if it has one.
    """

    ranks: tuple[int, ...]
    world: int
    running: tuple[Pulse, ...]
    steps: int
    failed: bool
    parked: bool
    refused: bool
    status: int | None
    processor_seconds: float
    processes: int


@dataclass(frozen=True)
class WatchEnded(Event):
    """``why`` is the name of a ``Stop``."""

    why: str


@dataclass(frozen=True)
class LastLook(Event):
    """Before any rank is killed: by process id, the latest that each has written, and when it vanished.

    ``refusal`` has the fields of the first write that could not be redirected.
    """

    pulses: Mapping[int, Pulse]
    ends: Mapping[int, End]
    gone: Mapping[int, float]
    status: int | None
    output: str
    refusal: tuple[str, str, float] | None


@dataclass(frozen=True)
class LastLooks(Event):
    """Of every node, the first rank's first. ``own`` is the position of the receiver's."""

    looks: tuple[LastLook, ...]
    own: int
