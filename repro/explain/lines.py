"""The lines of a log that can matter, without colours and prefixes, in bounded memory."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

# A block without any of these is skipped unread, which is what makes gigabytes quick.
_MARKS: tuple[str, ...]
_MARKS = ("Error", "Exception", 'File "', "Traceback", "what()", "Timed out", "Watchdog", "Expected to", "by peer")
_MARKS += ("NCCL WARN", "exitcode", "Root Cause", "(shm)", "error:", "exception", "Assertion", "death signal")
_MARKS += ("core dumped", "Segmentation fault")
_MARK = re.compile("|".join(map(re.escape, _MARKS)))
_LINES_AFTER = 32  # a mark, for its message or its line of source, among other ranks' lines
_LINES_AT_START = 200  # of what may be a pasted message without any mark
_CHARACTERS_A_LINE = 1000  # a longer line counts as several, so that a log without line breaks is skipped too
_RANK_DIGITS = 9  # no job has more, and int() refuses thousands
_COLOUR = re.compile(r"(?:\x1b|\\x1b|\\033|#033|\^\[|\u241b)\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b]*\x07|\ufeff")
_PREFIX = re.compile(
    r"""\s{0,8}(?:
        \[rank(?P<rank>\d+)\]:                                  # torch
      | \[[a-z_]+(?P<local>\d+)(?:\|\d+)?\]:                    # torchrun --tee, with its role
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


def _line(text: str) -> Line:
    found: dict[str, str] = {}
    while prefix := _PREFIX.match(text):
        for name, value in prefix.groupdict().items():
            if value:
                found[name] = value
        text = text[prefix.end() :]
    if "rank" not in found and (glued := re.search(r"\[rank(\d+)\]: ?", text)):  # after a progress bar
        found["rank"], text = glued[1], text[glued.end() :]
    number = found.get("rank") or found.get("mpi") or found.get("local") or found.get("task")
    rank = int(number[:_RANK_DIGITS]) if number else None
    return Line((found["rank"],) if "rank" in found else tuple(found.values()), rank, text.rstrip())


def read(blocks: Iterable[str]) -> Iterator[Line]:
    wanted = _LINES_AT_START
    for block in blocks:
        block = block.replace("\x00", "")  # the hole in a rotated log, or UTF-16 that was appended to one
        if wanted > 0 or any(mark in block for mark in _MARKS):
            for text in filter(None, _COLOUR.sub("", block).replace("\r", "\n").split("\n")):
                if _MARK.search(text):
                    wanted = max(wanted, _LINES_AFTER)
                else:
                    wanted -= 1 + len(text) // _CHARACTERS_A_LINE
                if wanted > 0:
                    yield _line(text)
