"""From a pasted error or a whole job log to the bug behind it."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import BinaryIO

from .. import catalogue
from ..catalogue import Bug
from ..catalogue.entries.collectives import collective_shapes_differ, forward_on_one_rank
from ..core.errors import BadInput
from ..core.outcome import PEER_LOST, Verdict
from . import blocks, endings, errors, lines, watchdog
from .errors import Logged

__all__ = ["Explanation", "from_stream", "from_text"]

_STORE_LOST = re.compile(r"[Ff]ailed to recv, got 0 bytes")  # the rank that held it has ended
_MOST_PEERS = 64  # a longer list of ranks tells a reader nothing more
_MOST_WAITS = 1 << 19  # characters: the tracebacks of about as many ranks


@dataclass(frozen=True)
class Explanation:
    """``bugs`` are most likely first. ``earlier`` is an unknown error that came before ``first``.

    ``later`` is another error after it, and ``detail`` what ``first`` says of this case.
    ``cut_off`` says that the log is an archive whose end could not be read.
    """

    bugs: tuple[Bug, ...] = ()
    first: Logged | None = None
    earlier: Logged | None = None
    peers: tuple[int | None, ...] = ()
    later: Logged | None = None
    detail: str = ""
    cut_off: bool = False


def _bugs(error: Logged, context: str) -> list[Bug]:
    for text in error.readings:
        if bugs := catalogue.candidates(text, context):
            return bugs
    return []


@dataclass
class _Leads:
    """The first error of each kind in a log."""

    known: Logged | None = None
    unknown: Logged | None = None
    waited: Logged | None = None
    ended: Logged | None = None
    warned: Logged | None = None  # NCCL also warns of what it survives, so this is the last resort
    collectives: dict[int, watchdog.Wait] = field(default_factory=dict)
    peers: dict[int | None, None] = field(default_factory=dict)
    waits: str = ""  # where each waiting rank was: together they tell one hang from another

    def add(self, error: Logged) -> None:
        bugs = _bugs(error, error.context)
        if endings.SECOND_HAND.search(error.headline) and (not bugs or endings.signal(error.text)):
            self.ended = _better(self.ended, error, _names_the_first_to_end)
        elif bugs and Verdict.HANG in bugs[0].symptoms:
            self.waited = _better(self.waited, error, lambda _: True)
            self._add_peer(error)
        elif bugs:
            self.known = _better(self.known, error, _was_raised)
        elif PEER_LOST.search(error.text) or _STORE_LOST.search(error.text):
            self._add_peer(error)
        elif error.headline.startswith(errors.NCCL_WARNING):
            self.warned = self.warned or error
        else:
            self.unknown = _better(self.unknown, error, _was_raised)

    def _add_peer(self, error: Logged) -> None:
        if len(self.peers) < _MOST_PEERS:
            self.peers[error.rank] = None
        if len(self.waits) < _MOST_WAITS:
            self.waits += error.context
        if len(self.collectives) < _MOST_PEERS and (wait := watchdog.wait(error.text)):
            self.collectives.setdefault(wait.rank, wait)

    def explanation(self) -> Explanation:
        known, waited, ended, peers = self.known, self.waited, self.ended, tuple(self.peers)
        raised = self.unknown if self.unknown and _was_raised(self.unknown) else None
        if ended and _bugs(ended, "") and _precedes(ended, known, waited, raised):
            return _ending(ended, peers)
        if waited and _precedes(waited, known, raised):
            return self._hang(waited, known or raised)
        if known:
            bugs = _bugs(known, known.context)
            before = raised if raised and _precedes(raised, known) else None
            if before and _wraps(before, known):
                known = known if known.location else replace(known, traceback=before.traceback)
                before = None
            after = None if before or _was_raised(known) else raised
            return Explanation(tuple(bugs), known, before, peers, after, _detail(known, bugs))
        if self.unknown:
            return Explanation((), self.unknown, None, peers, None, self._nccl_reason(self.unknown))
        if ended and (endings.signal(ended.text) or not peers):
            return _ending(ended, peers)
        return Explanation(first=self.warned, peers=peers)

    def _nccl_reason(self, error: Logged) -> str:
        """Old releases leave it out of the error, and NCCL_DEBUG prints it as a warning."""
        if error.last_error or "NCCL error" not in error.headline:
            return error.last_error
        for line in (*error.message, self.warned.headline if self.warned else ""):
            if errors.NCCL_WARNING in line:
                return line[line.index(errors.NCCL_WARNING) :]
        return ""

    def _hang(self, waited: Logged, later: Logged | None) -> Explanation:
        bugs = _bugs(waited, self.waits)
        detail = _detail(waited, bugs)
        if differing := watchdog.disagreement(self.collectives.values()):
            detail = str(differing)
        if differing and differing.is_of_shapes:
            bugs.insert(0, collective_shapes_differ.BUG)
        if watchdog.share_a_broadcast(self.collectives.values()):
            bugs.sort(key=lambda bug: bug is forward_on_one_rank.BUG)
        if self.known:  # the logs of several ranks may have been joined end to end
            bugs += _bugs(self.known, self.known.context)
        distinct = {bug.id: bug for bug in bugs}
        others = tuple(rank for rank in self.peers if rank != waited.rank)
        return Explanation(tuple(distinct.values()), waited, None, others, later, detail)


def from_stream(stream: BinaryIO) -> Explanation:
    log, leads = blocks.Log(stream), _Leads()
    for error in errors.find(lines.read(log)):
        leads.add(error)
    found = leads.explanation()
    if not log.is_text and not (found.first or found.peers):
        raise BadInput(
            "this log is not text. If it is compressed, other than once with gzip, unpack it: "
            "xzcat job.log.xz | ddp-repro explain"
        )
    return replace(found, cut_off=log.cut_off)


def _was_raised(error: Logged) -> bool:
    """Rather than quoted by a warning."""
    return bool(error.traceback)


def _wraps(unknown: Logged, known: Logged) -> bool:
    """The two are one error: torch raises some again with the same message, and a checkpoint prints each rank's."""
    message = unknown.headline.partition(": ")[2]
    return message.startswith("CheckpointException ranks") or bool(message and f": {message}" in known.headline)


def _names_the_first_to_end(error: Logged) -> bool:
    return bool(endings.FIRST.search(error.headline))


def _better(held: Logged | None, error: Logged, preferred: Callable[[Logged], bool]) -> Logged:
    """The preferred of the two, and otherwise the earlier."""
    return min(held or error, error, key=lambda each: (not preferred(each), each.line))


def _precedes(error: Logged, *others: Logged | None) -> bool:
    return all(error.line < other.line for other in others if other)


def _detail(error: Logged, bugs: list[Bug]) -> str:
    if bugs and bugs[0].detail and (read := bugs[0].detail.read(error.text)):
        return read
    return error.last_error


def _ending(report: Logged, peers: tuple[int | None, ...]) -> Explanation:
    """The report's traceback is the launcher's own, so it locates nothing."""
    first = replace(report, rank=endings.rank(report.text), traceback="")
    return Explanation(tuple(_bugs(report, "")), first, None, peers, None, endings.meaning(report.text))


def from_text(text: str) -> Explanation:
    return from_stream(io.BytesIO(text.encode(errors="replace")))
