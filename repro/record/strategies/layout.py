"""How a parameter is spread over the ranks."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


@dataclass(frozen=True)
class Layout:
    """It is ``readable`` if each element that this rank holds has a known index in the tensor of the forward.

    ``copy`` are the ranks whose shards make one whole with this rank's, and is empty if it holds the whole. ``peers``
    are those that average their gradients with it; none if that is not known. It is ``low_precision`` if it is used or
    reduced in 16 bits.
    """

    readable: bool = True
    copy: tuple[int, ...] = ()
    peers: tuple[int, ...] = ()
    low_precision: bool = False
    zeros_for_unused: bool = False


class HeldBack(Enum):
    """A gradient that a strategy keeps outside ``.grad`` while it accumulates."""

    FROM_THE_SYNC = auto()
    FROM_THE_REPLICAS = auto()  # HSDP has reduced it within one copy only
