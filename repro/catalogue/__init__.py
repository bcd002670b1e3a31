"""The only home of knowledge about a bug."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from ..errors import BadInput, unknown
from . import entries
from .entry import Bug

__all__ = ["Bug", "bugs", "find", "signed_by"]


@functools.cache
def bugs() -> tuple[Bug, ...]:
    names = sorted(module.name for module in pkgutil.iter_modules(entries.__path__))
    return tuple(importlib.import_module(f"{entries.__name__}.{name}").BUG for name in names)


def find(bug_id: str) -> Bug:
    for bug in bugs():
        if bug.id == bug_id:
            return bug
    raise BadInput(unknown("bug", bug_id, (bug.id for bug in bugs())))


def signed_by(error: str) -> list[Bug]:
    """The bugs whose signature is in an error's type and message."""
    return [bug for bug in bugs() if bug.signed(error)]
