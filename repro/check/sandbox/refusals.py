"""The supervisor's record of what it kept a job from doing, for the controller to read."""

from __future__ import annotations

import time
from pathlib import Path

from ...core.events.sandbox import Refusals, RefusedConnection, RefusedWrite
from ...core.trace import encode, read_event
from ..probes.rendezvous import publish
from ..probes.sandbox_hooks import OUTSIDE

_FOLDER = "refusals"


def _record(scratch: str, refusal: RefusedWrite | RefusedConnection) -> None:
    folder = Path(scratch, _FOLDER)
    folder.mkdir(exist_ok=True)
    publish(folder / f"{time.time_ns()}.{type(refusal).__name__}", encode(refusal))


def record_write(scratch: str, program: str, action: str) -> None:
    _record(scratch, RefusedWrite(program, action, time.time()))


def record_connection(scratch: str, program: str, host: str, is_a_datagram: bool) -> None:
    _record(scratch, RefusedConnection(program, host, time.time(), is_a_datagram))


def read(scratch: Path) -> Refusals:
    writes = sorted((scratch / _FOLDER).glob(f"*.{RefusedWrite.__name__}"))
    connections = sorted((scratch / _FOLDER).glob(f"*.{RefusedConnection.__name__}"))
    return Refusals(
        write=read_event(writes[0], RefusedWrite) if writes else None,
        connections=tuple(read_event(path, RefusedConnection) for path in connections),
        outside=(scratch / OUTSIDE).exists(),
    )
