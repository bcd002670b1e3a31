"""The only home of knowledge about a bug."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re

from ..errors import BadInput, unknown
from . import entries
from .entry import Bug

__all__ = ["Bug", "bugs", "candidates", "find", "signed_by"]


@functools.cache
def bugs() -> tuple[Bug, ...]:
    names = sorted(module.name for module in pkgutil.iter_modules(entries.__path__))
    return tuple(importlib.import_module(f"{entries.__name__}.{name}").BUG for name in names)


def find(bug_id: str) -> Bug:
    for bug in bugs():
        if bug.id == bug_id:
            return bug
    raise BadInput(unknown("bug", bug_id, (bug.id for bug in bugs())))


@functools.lru_cache(maxsize=16)  # in a log, every rank prints the same error
def signed_by(error: str) -> tuple[Bug, ...]:
    """The bugs whose signature is in an error's type and message."""
    return tuple(bug for bug in bugs() if bug.signed(error))


def candidates(error: str, context: str) -> list[Bug]:
    """The bugs that an error can be. Clues decide; without any, the bug that needs none is the likeliest."""

    def clues(bug: Bug) -> int:
        return sum(bool(re.search(clue, context) or re.search(clue, error)) for clue in bug.clues)

    signed = list(signed_by(error))
    # A bug whose error is a common one has clues, and without any of them the error is no evidence for it.
    if not any(clues(bug) or not bug.clues for bug in signed):
        return []
    if any(map(clues, signed)):
        signed = [bug for bug in signed if clues(bug) or not bug.clues]
    return sorted(signed, key=lambda bug: (-clues(bug), bool(bug.clues)))
