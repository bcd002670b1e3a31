"""What the sandbox kept a user's job from doing."""

from __future__ import annotations

from dataclasses import dataclass

from . import Event


@dataclass(frozen=True)
class RefusedWrite(Event):
    """One that could not be redirected. The job ends at the first, and it is not the script's fault."""

    program: str
    action: str
    time: float

    @property
    def explanation(self) -> str:
        return (
            f"the job was ended when {self.program} tried to {self.action}. That cannot be kept apart from your files "
            "here. To watch further, turn that step off or put its path under $TMPDIR, as the job inherits that"
        )


@dataclass(frozen=True)
class RefusedConnection(Event):
    """The first attempt to reach ``host``, which is spelt as ``--network`` takes it."""

    program: str
    host: str
    time: float
    is_a_datagram: bool = False


@dataclass(frozen=True)
class Refusals(Event):
    """The first write, and the connections in their order. ``outside``: a process was started outside the sandbox."""

    write: RefusedWrite | None = None
    connections: tuple[RefusedConnection, ...] = ()
    outside: bool = False
