"""A user's job, as it was when the watching ended."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..core.events.process import Error, Membership, Place, Status
from ..core.events.sandbox import Refusals
from ..core.trace import Trace
from ..launch.supervisor import Stop
from .sandbox.offline import Offline


@dataclass(frozen=True)
class Rank:
    """``died`` is when its process vanished without a word, and ``fault`` what Python's fault handler wrote."""

    number: int
    world: int
    trace: Trace
    place: Place = field(default_factory=Place)
    status: Status = field(default_factory=Status)
    finished: bool = False
    error: Error | None = None
    died: float | None = None
    fault: str = ""

    @property
    def waits_in(self) -> str:
        """A collective, or the empty string."""
        return "" if self.finished else self.place.collective

    @property
    def in_backward(self) -> bool:
        return "backward" in self.place.collective

    @property
    def whereabouts(self) -> str:
        done = f"after {len(self.trace.steps)} steps"
        if self.finished:
            return f"rank {self.number} has left the script {done}"
        doing = f"waits in {self.waits_in}" if self.waits_in else "is"
        return f"rank {self.number} {doing} at {self.place.location or 'a line of a library'}, {done}"


@dataclass(frozen=True, eq=False)
class WatchedJob:
    """``status`` is the command's exit status, if it has one. ``errors`` are of processes that never became ranks.

    Each ``check`` that took part has one of the ``sandboxes``. ``overlay`` and ``offline`` describe this node's.
    """

    ranks: tuple[Rank, ...]
    stop: Stop
    timeout: float
    status: int | None = None
    output: str = ""
    refusals: Refusals = field(default_factory=Refusals)
    errors: tuple[Error, ...] = ()
    arrivals: tuple[Membership, ...] = ()
    sandboxes: int = 1
    overlay: bool = False
    offline: tuple[Offline, ...] = ()
    uncompiled: WatchedJob | None = None  # a second run, without torch.compile
    redealt: WatchedJob | None = None  # one that deals a batch again, if this one ended before it could
    trial: WatchedJob | None = None  # the ranks on made-up gradients
    single_process: WatchedJob | None = None  # one process on the same
    uncut: WatchedJob | None = None  # one process on its own samples
    without_dropout: WatchedJob | None = None  # the ranks' first step, to compare with that
    why_no_single_process: str = ""

    @property
    def finished(self) -> bool:
        """Whether every rank has left the script."""
        return all(rank.finished for rank in self.ranks)
