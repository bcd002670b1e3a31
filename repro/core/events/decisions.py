"""What a rank reports of the metrics that steer its training, and of its frameworks' own warnings."""

from __future__ import annotations

from dataclasses import dataclass

from . import Event


@dataclass(frozen=True)
class MetricRead(Event):
    """The class ``reader`` of a ``framework`` was given this value to decide by. ``name`` is empty if it has none."""

    framework: str
    reader: str
    name: str
    value: float
    location: str | None


@dataclass(frozen=True)
class FrameworkWarned(Event):
    """About ranks, devices or syncing."""

    framework: str
    text: str
