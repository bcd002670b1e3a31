"""Puts each error of a log together again: its rank, its traceback and its message."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from .. import catalogue
from ..core.frames import is_library
from ..core.outcome import PEER_LOST
from . import endings, watchdog
from .lines import Line

_RAISED = re.compile(r"(?<![\w.])(?:\w+\.){0,8}(?:\w{0,60}(?:Error|Exception)|KeyboardInterrupt)(?::(?=\s|$)|$)")
_FRAME = re.compile(r'File "([^"]*)", line (\d+)|[│|] (/\S+\.py):(\d+) in ')
_SPAWNED = re.compile(r"-- Process (\d{1,9}) terminated")
_NAMED_RANK = re.compile(r"\bRank (\d{1,9})\] ")  # by NCCL's watchdog, for logs whose lines have no prefix
_SOURCE_CODE = re.compile(r"[\s>]*(│.*)?(raise|except|class|assert)\b|\s*│ [❱ ] +\d+ ")
_NCCL_RESULT = re.compile(r"\bnccl[A-Z]\w+:")
# Failures that no Python exception reports: of a C++ thread, the interpreter, the shell, Slurm and argparse.
_NATIVE = re.compile(
    r"(?<=terminated with exception: )|(?<=what\(\):  )(?!.*terminated with exception: )|Fatal Python error"
    r"|Segmentation fault|\w[\w ]{0,30}\(core dumped\)|slurmstepd\S*: error: |\S{1,80}\.py: error: "
)
NCCL_WARNING = "NCCL WARN"
_LAST_ERROR = "Last error:"
_MESSAGE_LINES = 12  # enough to hold a signature that a terminal wrapped
_TRACEBACK_LINES = 400  # over a hundred frames, which reaches through a framework to the user's script
_RECENT_LINES = 24  # a traceback's frames lie closer together than this, even with rich's lines of source
_SHORTEST_WRAPPED = 20  # no terminal is narrower, so a shorter line was not wrapped
_LONGEST_LINE = 4000  # of a message: DDP's run to paragraphs, on one line
_LONGEST_CONTEXT_LINE = 300  # a frame's path and function, or its line of source
_BEFORE_SIGNATURE = 200  # characters that may still be the start of the same message
_MOST_SOURCES = 256  # bounds memory where each line seems to have a writer of its own
_PASTED_LINES = 200  # more than anyone pastes of one message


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
    def last_error(self) -> str:
        """NCCL's reason, which follows two lines that are the same for many faults."""
        _, _, after = "\n".join(self.message).partition(_LAST_ERROR)
        return after.strip().partition("\n")[0]

    @property
    def location(self) -> str | None:
        """The innermost frame of the user's own code."""
        for file, line, rich_file, rich_line in reversed(_FRAME.findall(self.traceback)):
            if not is_library(file or rich_file):
                return f"{file or rich_file}:{line or rich_line}"
        return None


@dataclass
class _Writer:
    traceback: deque[str] = field(default_factory=lambda: deque(maxlen=_TRACEBACK_LINES))
    recent: deque[str] = field(default_factory=lambda: deque(maxlen=_RECENT_LINES))
    since_frame: int = 0
    rank: int | None = None
    named_rank: int | None = None
    line: int = 0
    message: list[str] = field(default_factory=list)

    def close(self) -> Iterator[Logged]:
        if self.message:
            rank = self.named_rank if self.rank is None else self.rank
            yield Logged(self.line, rank, tuple(self.message), "\n".join(self.traceback), "\n".join(self.recent))
            self.message = []
            self.traceback.clear()


def _signatures() -> list[re.Pattern[str]]:
    texts: list[str] = []
    for bug in catalogue.bugs():
        texts += bug.signatures
    return [*map(re.compile, dict.fromkeys(texts)), PEER_LOST]


def find(lines: Iterable[Line]) -> Iterator[Logged]:
    """Not in order: an error is complete only when its writer moves on."""
    signatures = _signatures()
    writers: dict[tuple[str, ...], _Writer] = {}
    pasted: list[str] = []
    found, source, long = False, tuple[str, ...](), False
    for number, line in enumerate(lines):
        text = line.text
        spawned, frame, header = _SPAWNED.search(text), _FRAME.search(text), "Traceback (most recent" in text
        # The rest of a line that a terminal wrapped has no prefix of its own.
        if line.source or not long or spawned or frame or header or text.startswith("    ") or _RAISED.match(text):
            source = line.source
        long = (
            len(text) > _SHORTEST_WRAPPED or text.lstrip().startswith("File") or text.endswith(("Error:", _LAST_ERROR))
        )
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
            named = _NAMED_RANK.search(text)
            writer.named_rank = int(named[1]) if named else None
            if _is_whole(writer.message[0]):
                yield from writer.close()
        elif writer.message:
            writer.message.append(text[:_LONGEST_LINE])
            if len(writer.message) >= _MESSAGE_LINES:
                yield from writer.close()
        else:
            writer.recent.append(text[:_LONGEST_CONTEXT_LINE])
            if frame or header or writer.traceback:
                writer.traceback.append(text[:_LONGEST_CONTEXT_LINE])
    for writer in writers.values():
        yield from writer.close()
    whole = Logged(0, None, tuple(pasted), "")
    if not found and any(map(catalogue.signed_by, whole.readings)):  # a wrapped message without its type
        yield whole


def _start(text: str, writer: _Writer, signatures: list[re.Pattern[str]]) -> int | None:
    """Where an error's message starts in this line, if one does."""
    if _SOURCE_CODE.match(text) or _continues_nccl(text, writer.message):
        return None
    if report := endings.FAILED.search(text) or endings.STOPPED.search(text) or endings.ROOT_CAUSE.search(text):
        return report.start()
    raised = ("Error" in text or "Exception" in text or "Interrupt" in text) and _RAISED.search(text)
    if raised:
        return raised.start()
    if writer.message and endings.ROOT_CAUSE.match(writer.message[0]):
        return None
    # A known message without its type, unless it is the rest of the error just before it.
    if watchdog.wait(text) or _takes_another_error(writer.message, signatures):
        if hit := _signature_in(text, signatures):
            return max(0, hit.start() - _BEFORE_SIGNATURE)
        if native := _NATIVE.search(text):
            return native.start()
    if not writer.message and NCCL_WARNING in text:
        return text.index(NCCL_WARNING)
    return None


def _takes_another_error(message: list[str], signatures: list[re.Pattern[str]]) -> bool:
    return not message or (len(message) > 2 and not _signature_in(" ".join(message), signatures))


def _is_whole(headline: str) -> bool:
    """Whether the lines after this one are about something else."""
    return bool(endings.FAILED.match(headline) or endings.STOPPED.match(headline)) or headline.startswith(NCCL_WARNING)


def _continues_nccl(text: str, message: list[str]) -> bool:
    """NCCL's errors go on with the name of their result, which looks like a new error, and then their reason."""
    if not message:
        return False
    return message[-1].endswith(_LAST_ERROR) or ("NCCL" in message[0] and bool(_NCCL_RESULT.match(text.lstrip())))


def _signature_in(text: str, signatures: list[re.Pattern[str]]) -> re.Match[str] | None:
    for signature in signatures:
        if hit := signature.search(text):
            return hit
    return None
