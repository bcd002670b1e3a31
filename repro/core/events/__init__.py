"""What ranks report beside their optimizer steps: one frozen dataclass for each kind of event.

``matrix`` has the events of a cell, and the other modules those of a user's script. A field holds Python's own plain
types, ``Stored`` tensors, and this package's dataclasses and enums.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Event:
    """The base of every kind."""
