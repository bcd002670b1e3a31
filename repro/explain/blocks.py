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
# zlib drops all that a read has unpacked if it then meets damage, and a log's error is often just before the cut.
_PIECE = 512
_GZIP_MAGIC = b"\x1f\x8b"
# Compressed data decodes to over 40% replacement characters, and a log in the wrong encoding to a few.
_MOST_UNDECODABLE = 0.2


class _Rejoined(io.RawIOBase):
    """A stream with the bytes put back that were read to recognise it."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = head, rest

    def readinto(self, buffer: Any) -> int:
        data, self._head = self._head[: len(buffer)] or self._rest.read(len(buffer)), self._head[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)


class Log:
    """Iterate over it once. After that, ``cut_off`` says whether it is an archive that could not be read to its end."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.cut_off = False
        self._characters = self._undecodable = 0

    @property
    def is_text(self) -> bool:
        return self._undecodable <= _MOST_UNDECODABLE * self._characters

    def __iter__(self) -> Iterator[str]:
        """Whole lines. One that is longer than a block is split, with an overlap so that no phrase is lost."""
        decoder = webencodings.IncrementalDecoder("utf-8", errors="replace")  # or UTF-16, by its byte-order mark
        rest = ""
        for chunk in self._chunks():
            fresh = decoder.decode(chunk)
            self._characters += len(fresh)
            self._undecodable += fresh.count("\N{REPLACEMENT CHARACTER}")
            text = rest + fresh
            cut = max(text.rfind("\n"), text.rfind("\r")) + 1
            if len(text) - cut > _BLOCK:
                yield text
                rest = text[-_OVERLAP:]
            else:
                yield text[:cut]
                rest = text[cut:]
        yield rest + decoder.decode(b"", final=True)

    def _chunks(self) -> Iterator[bytes]:
        chunk = self._stream.read(_BLOCK)
        if chunk.startswith(_GZIP_MAGIC):
            yield from self._unpacked(gzip.GzipFile(fileobj=_Rejoined(chunk, self._stream)))
            return
        while chunk:
            yield chunk
            chunk = self._stream.read(_BLOCK)

    def _unpacked(self, archive: gzip.GzipFile) -> Iterator[bytes]:
        chunk = bytearray()
        try:
            while piece := archive.read1(_PIECE):
                chunk += piece
                if len(chunk) >= _BLOCK:
                    yield bytes(chunk)
                    chunk.clear()
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.cut_off = True
        yield bytes(chunk)
