"""What the ``check`` on one node of a job tells those on the others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

from . import Event
from .process import End, Heartbeat
from .sandbox import Refusals


@dataclass(frozen=True)
class NodeState(Event):
    """At one look. ``ranks`` are all that have arrived, and ``running`` has the heartbeats of those not yet ended.

    ``status`` is the command's exit status, if it has one. ``refused``: the sandbox has ended the job. ``cut_off``: it
    has refused a connection, and no rank has got anywhere since. ``listeners`` are the job's addresses and ports.
    """

    ranks: tuple[int, ...]
    world: int
    running: tuple[Heartbeat, ...]
    steps: int
    failed: bool
    parked: bool
    refused: bool
    status: int | None
    processor_seconds: float
    processes: int
    cut_off: bool = False
    listeners: frozenset[tuple[str, int]] = frozenset()


@dataclass(frozen=True)
class Listeners(Event):
    """Once every rank is under one of these many ``check`` commands: the addresses and ports of the whole job."""

    nodes: int
    at: frozenset[tuple[str, int]]


@dataclass(frozen=True)
class WatchEnded(Event):
    """``why`` is the name of a ``Stop``."""

    why: str


@dataclass(frozen=True)
class LastLook(Event):
    """Before any rank is killed: by process id, the latest that each has written, and when it vanished."""

    heartbeats: Mapping[int, Heartbeat]
    ends: Mapping[int, End]
    gone: Mapping[int, float]
    status: int | None
    output: str
    refusals: Refusals


@dataclass(frozen=True)
class LastLooks(Event):
    """Of every node, the first rank's first. ``own`` is the position of the receiver's."""

    looks: tuple[LastLook, ...]
    own: int
