"""From a pasted error or a whole job log to the bug behind it."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass
from typing import BinaryIO

from .. import catalogue
from ..catalogue import Bug
from ..outcome import PEER_LOST, Verdict
from . import errors, lines
from .errors import Logged

__all__ = ["Explanation", "from_stream", "from_text"]

# A launcher's report of a rank's end, and the errors of a rank that it stops.
_SECOND_HAND = re.compile(r"ChildFailedError|Process(Raised|Exited)Exception|SignalException|CalledProcessError|^Keyb")
_MOST_PEERS = 64
_MOST_WAITS = 1 << 19  # characters


@dataclass(frozen=True)
class Explanation:
    """``bugs`` are most likely first. ``earlier`` is an unknown error that came before ``first``."""

    bugs: tuple[Bug, ...] = ()
    first: Logged | None = None
    earlier: Logged | None = None
    peers: tuple[int | None, ...] = ()


def _bugs(error: Logged, context: str) -> list[Bug]:
    return next(filter(None, (catalogue.candidates(text, context) for text in error.readings)), [])


def from_stream(stream: BinaryIO) -> Explanation:
    known = unknown = waited = ended = None
    peers: dict[int | None, None] = {}
    waits = ""  # where each waiting rank was: together they tell one hang from another
    for error in errors.find(lines.read(stream)):
        bugs = _bugs(error, error.context)
        hang = bool(bugs) and bugs[0].symptom is Verdict.HANG
        if hang or (not bugs and PEER_LOST.search(error.text)):
            waited = _earlier(waited, error) if hang else waited
            if len(peers) < _MOST_PEERS:
                peers[error.rank] = None
            if len(waits) < _MOST_WAITS:
                waits += error.context
        elif bugs:
            known = _earlier(known, error)
        elif _SECOND_HAND.search(error.headline):
            ended = _earlier(ended, error) if "ProcessExited" in error.headline else ended
        elif error.traceback or not (unknown and unknown.traceback):
            # An error with a traceback outranks one that a warning only quotes.
            unknown = error if error.traceback and unknown and not unknown.traceback else _earlier(unknown, error)
    others = tuple(peers)
    if known:
        before = unknown if unknown and unknown.traceback and unknown.line < known.line else None
        return Explanation(tuple(_bugs(known, known.context)), known, before, others)
    if waited and not (unknown and unknown.traceback and unknown.line < waited.line):
        return Explanation(tuple(_bugs(waited, waits)), waited, None, tuple(r for r in others if r != waited.rank))
    return Explanation((), unknown or ended, None, others)


def _earlier(held: Logged | None, error: Logged) -> Logged:
    return held if held and held.line <= error.line else error


def from_text(text: str) -> Explanation:
    return from_stream(io.BytesIO(text.encode(errors="replace")))
