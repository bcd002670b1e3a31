"""Puts each error of a log together again: its rank, its traceback and its message."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from .. import catalogue
from ..outcome import PEER_LOST
from .lines import Line

_RAISED = re.compile(r"(?<![\w.])(?:\w+\.){0,8}(?:\w{0,60}(?:Error|Exception)|KeyboardInterrupt)(?::(?=\s|$)|$)")
_FRAME = re.compile(r'File "([^"]*)", line (\d+)|[│|] (/\S+\.py):(\d+) in ')
_SPAWNED = re.compile(r"-- Process (\d{1,9}) terminated")
_LIBRARY = re.compile(r"(site|dist)-packages|[/\\]lib[/\\]python\d|^<|/bin/[\w-]+$")
_MESSAGE_LINES = 12
_TRACEBACK_LINES = 400
_RECENT_LINES = 24
_SHORTEST_WRAPPED = 20
_LONGEST_LINE = 4000
_MOST_SOURCES = 256
_PASTED_LINES = 200


@dataclass(frozen=True)
class Logged:
    """One error. ``line`` orders it; ``message`` is its own line and those that follow from the same writer."""

    line: int
    rank: int | None
    message: tuple[str, ...]
    traceback: str
    before: str = ""  # the writer's last lines, for clues where a traceback was cut off or mixed with another

    @property
    def context(self) -> str:
        return f"{self.traceback}\n{self.before}"

    @property
    def headline(self) -> str:
        return self.message[0]

    @property
    def text(self) -> str:
        return " ".join(" ".join(self.message).split())

    @property
    def readings(self) -> tuple[str, str]:
        """A terminal breaks a long line between words, or within one."""
        return self.text, "".join(self.message)

    @property
    def location(self) -> str | None:
        frames = [(a or c, b or d) for a, b, c, d in _FRAME.findall(self.traceback)]
        return next((f"{file}:{line}" for file, line in reversed(frames) if not _LIBRARY.search(file)), None)


@dataclass
class _Writer:
    traceback: deque[str] = field(default_factory=lambda: deque(maxlen=_TRACEBACK_LINES))
    recent: deque[str] = field(default_factory=lambda: deque(maxlen=_RECENT_LINES))
    since_frame: int = 0
    rank: int | None = None
    line: int = 0
    message: list[str] = field(default_factory=list)

    def close(self) -> Iterator[Logged]:
        if self.message:
            yield Logged(self.line, self.rank, tuple(self.message), "\n".join(self.traceback), "\n".join(self.recent))
            self.message = []
            self.traceback.clear()


def find(lines: Iterable[Line]) -> Iterator[Logged]:
    """Not in order: an error is complete only when its writer moves on."""
    signatures = [re.compile(text) for text in {s for bug in catalogue.bugs() for s in bug.signatures}] + [PEER_LOST]
    writers: dict[tuple[str, ...], _Writer] = {}
    pasted: list[str] = []
    found, source, long = False, tuple[str, ...](), False
    for number, line in enumerate(lines):
        text = line.text
        spawned, frame, header = _SPAWNED.search(text), _FRAME.search(text), "Traceback (most recent" in text
        # The rest of a line that a terminal wrapped has no prefix of its own.
        if line.source or not long or spawned or frame or header or text.startswith("    ") or _RAISED.match(text):
            source = line.source
        long = len(text) > _SHORTEST_WRAPPED or text.lstrip().startswith("File") or text.endswith("Error:")
        if source not in writers:
            if len(writers) >= _MOST_SOURCES:
                yield from writers.pop(next(iter(writers))).close()
            writers[source] = _Writer()
        writer = writers[source]
        if number < _PASTED_LINES:
            pasted.append(text[:_LONGEST_LINE])
        start = None if frame else _start(text, writer, signatures)
        if spawned or frame or header or start is not None:
            yield from writer.close()
        writer.rank = int(spawned[1]) if spawned else writer.rank if line.rank is None else line.rank
        writer.since_frame = 0 if frame or header else writer.since_frame + 1
        if writer.since_frame > _RECENT_LINES and not writer.message:
            writer.traceback.clear()
        if start is not None:
            found = True
            writer.line, writer.message = number, [text[start : start + _LONGEST_LINE]]
        elif writer.message:
            writer.message.append(text[:_LONGEST_LINE])
            if len(writer.message) >= _MESSAGE_LINES:
                yield from writer.close()
        else:
            writer.recent.append(text[:300])
            if frame or header or writer.traceback:
                writer.traceback.append(text[:300])
    for writer in writers.values():
        yield from writer.close()
    whole = Logged(0, None, tuple(pasted), "")
    if not found and any(catalogue.signed_by(text) for text in whole.readings):  # a wrapped message without its type
        yield whole


def _start(text: str, writer: _Writer, signatures: list[re.Pattern[str]]) -> int | None:
    """Where an error's message starts in this line, if one does."""
    raised = ("Error" in text or "Exception" in text or "Interrupt" in text) and _RAISED.search(text)
    if raised and not re.match(r"\s*(│.*)?(raise|except|class)\b", text):
        return raised.start()
    # A known message without its type, unless it is the rest of the error just before it.
    if (len(writer.message) > 2 and not _signed(" ".join(writer.message), signatures)) or not writer.message:
        hit = next(filter(None, (signature.search(text) for signature in signatures)), None)
        return max(0, hit.start() - 200) if hit else None
    return None


def _signed(text: str, signatures: list[re.Pattern[str]]) -> bool:
    return any(signature.search(text) for signature in signatures)
