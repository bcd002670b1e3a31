"""A log's bytes, perhaps gzipped, as blocks of text. No more than a block or two is held at once."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import webencodings

_BLOCK = 1 << 16  # large enough that the work for a block is nothing beside its search
_OVERLAP = 4096  # more than is kept of any one line
_GZIP_MAGIC = b"\x1f\x8b"


class _Rejoined(io.RawIOBase):
    """A stream with the bytes put back that were read to recognise it."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = head, rest

    def readinto(self, buffer: Any) -> int:
        data, self._head = self._head[: len(buffer)] or self._rest.read(len(buffer)), self._head[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)


def _chunks(stream: BinaryIO) -> Iterator[bytes]:
    chunk = stream.read(_BLOCK)
    if not chunk.startswith(_GZIP_MAGIC):
        while chunk:
            yield chunk
            chunk = stream.read(_BLOCK)
        return
    archive = gzip.GzipFile(fileobj=_Rejoined(chunk, stream))
    try:
        while chunk := archive.read1(_BLOCK):
            yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile):  # an archive that was cut off
        return


def read(stream: BinaryIO) -> Iterator[str]:
    """Whole lines. One that is longer than a block is split, with an overlap so that no phrase is lost."""
    decoder = webencodings.IncrementalDecoder("utf-8", errors="replace")  # or UTF-16, by its byte-order mark
    rest = ""
    for chunk in _chunks(stream):
        text = rest + decoder.decode(chunk)
        cut = max(text.rfind("\n"), text.rfind("\r")) + 1
        if len(text) - cut > _BLOCK:
            yield text
            rest = text[-_OVERLAP:]
        else:
            yield text[:cut]
            rest = text[cut:]
    yield rest + decoder.decode(b"", final=True)
