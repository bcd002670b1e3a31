"""What NCCL's watchdog says of each rank's collective. Two ranks' reports together show more than either."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations

_WORK = re.compile(r"\[Rank (\d{1,9})\] Watchdog caught.*?SeqNum=(\d+), OpType=(\w+), NumelIn=(\d+)")


@dataclass(frozen=True)
class Wait:
    rank: int
    number: str
    operation: str
    elements: str

    def __str__(self) -> str:
        return f"rank {self.rank} is in {self.operation} of size {self.elements}"


@dataclass(frozen=True)
class Disagreement:
    """Two ranks that differ on what the collective of one number is."""

    one: Wait
    other: Wait

    @property
    def is_of_shapes(self) -> bool:
        """A script's own all_gather. Other collectives of unequal sizes are most often unrelated calls.

        So is a gather of one element, which is how the size of an object travels.
        """
        return all(wait.operation == "ALLGATHER" and wait.elements != "1" for wait in (self.one, self.other))

    def __str__(self) -> str:
        return f"as collective {self.one.number}, {self.one}, but {self.other}"


def wait(error: str) -> Wait | None:
    found = _WORK.search(error)
    return Wait(int(found[1]), found[2], found[3], found[4]) if found else None


def share_a_broadcast(waits: Iterable[Wait]) -> bool:
    """Then no rank is alone in it, as one is that runs DDP's forward by itself."""
    return sum(wait.operation == "BROADCAST" for wait in waits) > 1


def disagreement(waits: Iterable[Wait]) -> Disagreement | None:
    for one, other in combinations(waits, 2):
        if one.number == other.number and (one.operation, one.elements) != (other.operation, other.elements):
            return Disagreement(one, other)
    return None
