"""Standard output and standard error, which may lead to a full disk or take only ASCII."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from ..core.text import printable
from .files import CannotWrite


class _NamedOutput:
    """Stands in for ``sys.stdout``, whose errors do not say which file they are about."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding
        try:
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()  # or the error would come at Python's exit, too late to report
        except BrokenPipeError:
            raise
        except OSError as error:
            target = os.path.realpath(f"/dev/fd/{self._stream.fileno()}")
            discard(self._stream)
            raise CannotWrite(
                f"cannot write standard output ({target}): {error.strerror}. What it holds is incomplete. "
                "Free some space or redirect to another disk, and retry."
            ) from error
        return len(text)


@contextlib.contextmanager
def standard_output() -> Iterator[None]:
    """What the locale cannot spell is printed as an escape, as on standard error."""
    if not isinstance(sys.stdout, io.TextIOWrapper):  # closed, or replaced by a program that calls us
        yield
        return
    with contextlib.redirect_stdout(_NamedOutput(sys.stdout)):
        yield


def say(message: str) -> None:
    """Progress, on standard error. A log on a full disk must not end the run, though a reader that has left does."""
    try:
        print(printable(message), file=sys.stderr, flush=True)
    except BrokenPipeError:
        raise
    except OSError:
        discard(sys.stderr)


def announce(message: str) -> None:
    """Under the command's name. Never raises: Python would then exit with status 1, which reads as a verdict."""
    try:
        say(f"ddp-repro: {message}")
    except BrokenPipeError:
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """At exit Python tries again to write what a stream holds, and changes the exit status if that fails."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
