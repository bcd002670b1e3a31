"""What torch's pipelines and accelerate do differently from what a script has asked of them."""

from __future__ import annotations

from dataclasses import dataclass

from . import Event


@dataclass(frozen=True)
class PassedOver(Event):
    """These parameters are in the graph of a stage's output, but not among those that its split backward is for."""

    parameters: tuple[str, ...]
    location: str | None


@dataclass(frozen=True)
class DividedTwice(Event):
    """Two stages of this rank have each divided these parameters' gradients by the number of micro-batches."""

    parameters: tuple[str, ...]
    location: str | None


@dataclass(frozen=True)
class ClipLeftToDeepSpeed(Event):
    """accelerate was ``asked`` for one limit, and DeepSpeed has ``applied`` its own. That is 0 for no clip."""

    asked: float
    applied: float
    location: str | None


@dataclass(frozen=True)
class FsdpIgnored(Event):
    """accelerate was asked for FSDP, and has set up plain data parallelism."""

    location: str | None
