"""The errors that users see. Each says what was seen, what is allowed and what to do next."""

from __future__ import annotations

import difflib
from typing import Iterable

SKIP_STATUS = 125  # "this one cannot be tested", to git bisect run and to our own searches


class ReproError(Exception):
    """An error that the command line prints without a traceback."""

    exit_status = 1


class BadInput(ReproError, ValueError):
    """The user's arguments or files are wrong."""

    exit_status = 2


class CannotRun(ReproError, RuntimeError):
    """The input is fine, but this machine or stack cannot carry it out."""

    exit_status = 3


class BackendBroken(CannotRun):
    """The driver, NCCL or gloo fails before any training does."""


class Untestable(CannotRun):
    """A gate cannot judge this stack, so a search through commits must skip it and not blame it."""

    exit_status = SKIP_STATUS


def unknown(kind: str, seen: object, allowed: Iterable[str]) -> str:
    """Word the error for a name that is not one of ``allowed``, with the nearest spelling."""
    names = list(allowed)
    text = str(seen).lower()
    nearest = difflib.get_close_matches(text, names, n=1, cutoff=0.5) or [n for n in names if text and text in n]
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {kind} {str(seen)[:80]!r}.{guess} Allowed: {', '.join(names)}."
