"""The lines of a log that can matter, without colours and prefixes, in bounded memory."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

BLOCK = 1 << 16
# A block without any of these is skipped unread, which is what makes gigabytes quick.
_MARKS = ("Error", "Exception", 'File "', "Traceback", "what()", "Timed out", "Watchdog", "Expected to", "by peer")
_MARK = re.compile("|".join(map(re.escape, _MARKS)))
_LINES_AFTER = 32  # a mark, for its message or its line of source, among other ranks' lines
_LINES_AT_START = 200  # of what may be a pasted message without any mark
_COLOUR = re.compile(r"(?:\x1b|\\x1b|\\033|#033|\^\[|\u241b)\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b]*\x07|\ufeff")
_PREFIX = re.compile(
    r"""\s{0,8}(?:
        \[rank(?P<rank>\d+)\]:                                  # torch
      | \[default(?P<local>\d+)\]:                              # torchrun --tee
      | (?P<task>\d+):(?=\s|$|\[)                               # srun --label
      | \[\d+,(?:mpirank:)?(?P<mpi>\d+)[^]]*\]<std\w+>:         # mpirun --tag-output
      | \[?\d{4}-\d\d-\d\d[T\s][\d:.,]+(?:Z|[+-]\d\d:?\d\d)?\]? # a time stamp
      | (?P<host>\(\w+\ pid=[^)]*\)|\[pod/[^]]*\]|[\w.-]+\ +\|(?=\ )|[a-z][\w.-]*\d:(?=\ ))  # Ray, kubectl, pdsh
    )\ ?""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Line:
    """``source`` tells apart the writers whose lines are interleaved."""

    source: tuple[str, ...]
    rank: int | None
    text: str


class _Rejoined(io.RawIOBase):
    """A stream with the bytes put back that were read to recognise it."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = head, rest

    def readinto(self, buffer: Any) -> int:
        data, self._head = self._head[: len(buffer)] or self._rest.read(len(buffer)), self._head[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _blocks(stream: Any) -> Iterator[str]:
    """Whole lines. One that is longer than a block is split, with an overlap so that no phrase is lost."""
    data = stream.read(BLOCK)
    if data.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=_Rejoined(data, stream))
        data = _read(stream)
    decoder, rest = codecs.getincrementaldecoder(_encoding(data))(errors="replace"), ""
    while data:
        text = rest + decoder.decode(data)
        cut = max(text.rfind("\n"), text.rfind("\r")) + 1
        if len(text) - cut > BLOCK:
            yield text
            rest = text[-4096:]
        else:
            yield text[:cut]
            rest = text[cut:]
        data = _read(stream)
    yield rest + decoder.decode(b"", final=True)


def _read(stream: Any) -> bytes:
    try:
        return stream.read1(BLOCK) if isinstance(stream, gzip.GzipFile) else stream.read(BLOCK)
    except (EOFError, zlib.error, gzip.BadGzipFile):  # an archive that was cut off
        return b""


def _line(text: str) -> Line:
    found: dict[str, str] = {}
    while prefix := _PREFIX.match(text):
        found |= {name: value for name, value in prefix.groupdict().items() if value}
        text = text[prefix.end() :]
    if "rank" not in found and (glued := re.search(r"\[rank(\d+)\]: ?", text)):  # after a progress bar
        found["rank"], text = glued[1], text[glued.end() :]
    rank = next((int(found[name][:9]) for name in ("rank", "mpi", "local", "task") if name in found), None)
    return Line((found["rank"],) if "rank" in found else tuple(found.values()), rank, text.rstrip())


def read(stream: BinaryIO) -> Iterator[Line]:
    wanted = _LINES_AT_START
    for block in _blocks(stream):
        block = block.replace("\x00", "")  # UTF-16 that was appended to another encoding
        if wanted > 0 or any(mark in block for mark in _MARKS):
            for text in filter(None, _COLOUR.sub("", block).replace("\r", "\n").split("\n")):
                wanted = max(wanted, _LINES_AFTER) if _MARK.search(text) else wanted - 1 - len(text) // 1000
                if wanted > 0:
                    yield _line(text)
