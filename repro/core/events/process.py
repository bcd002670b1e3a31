"""What a process of a user's job reports of itself. Its heartbeat and its end each have a file, which it replaces."""

from __future__ import annotations

from dataclasses import dataclass

from ..frames import waits_in
from . import Event
from .resume import Hold, Position


@dataclass(frozen=True)
class ProbeError(Event):
    """Watching this subject failed, so the rank's records have a hole."""

    subject: str
    error: str


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Place:
    """A stack, outermost first, and the user's own line in it."""

    frames: tuple[Frame, ...] = ()
    location: str | None = None

    @property
    def collective(self) -> str:
        """What the stack waits in, or the empty string."""
        if self.frames and "/torch/distributed/checkpoint/" in self.frames[-1].file:
            return ""  # it reads or writes a file; its collectives have frames of their own
        return waits_in([(frame.file, frame.function) for frame in self.frames])

    @property
    def text(self) -> str:
        return "".join(f'  File "{frame.file}", line {frame.line}, in {frame.function}\n' for frame in self.frames)


@dataclass(frozen=True)
class Membership:
    """``joined`` is when the process became a rank."""

    rank: int
    world: int
    joined: float


@dataclass(frozen=True)
class Status:
    """``progress`` grows with whatever the process gets done. A ``parked`` one waits to be killed,
    but first runs on unwatched while it looks ``ahead``. While it is ``experimenting`` that has an end of its own.

    ``training`` describes DDP's last forward. ``rebroadcast`` says that DDP overwrote the buffers between its last
    two forwards, before any backward.

    ``advanced`` is when ``progress`` last grew. ``arrival`` is set once it waits to form its process group.

    Under ``check-resume``, all that a rank saves up to the position that it has ``reached`` is written.
    """

    progress: int = 0
    membership: Membership | None = None
    steps: int = 0
    backwards: int = 0
    training: bool = True
    rebroadcast: bool = False
    device: str = ""
    parked: bool = False
    ahead: bool = False
    experimenting: bool = False
    advanced: float = 0.0
    arrival: Membership | None = None
    reached: Position | None = None
    hold: Hold | None = None


@dataclass(frozen=True)
class Error:
    """``causes`` are the errors that led to it, one on each line."""

    type: str
    message: str
    place: Place
    time: float
    errno: int | None = None
    causes: str = ""
    under_fsdp2: bool = False

    @property
    def text(self) -> str:
        """On one line."""
        return " ".join(f"{self.type}: {self.message}".split())


@dataclass(frozen=True)
class Heartbeat(Event):
    status: Status
    place: Place


@dataclass(frozen=True)
class End(Event):
    """Without an ``error`` the process has left its script. An error that is not ``final`` may still be caught."""

    status: Status
    final: bool
    error: Error | None = None
