"""The only home of knowledge about a bug."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
from collections.abc import Iterable

from ..core.errors import BadInput, unknown
from . import entries
from .entry import Bug, Topic

__all__ = ["Bug", "bugs", "by_topic", "candidates", "find", "known", "name_fixes", "signed_by", "workarounds"]


@functools.cache
def bugs() -> tuple[Bug, ...]:
    """In the order of their file names, whatever their topic."""
    modules = pkgutil.walk_packages(entries.__path__, prefix=f"{entries.__name__}.")
    names = sorted((module.name for module in modules if not module.ispkg), key=lambda name: name.rpartition(".")[2])
    return tuple(importlib.import_module(name).BUG for name in names)


def by_topic(chosen: Iterable[Bug]) -> dict[Topic, list[Bug]]:
    """In the order of ``Topic``, without the empty ones."""
    groups: dict[Topic, list[Bug]] = {topic: [] for topic in Topic}
    for bug in chosen:
        groups[bug.topic].append(bug)
    return {topic: members for topic, members in groups.items() if members}


def find(bug_id: str) -> Bug:
    if bug := known(bug_id):
        return bug
    raise BadInput(unknown("bug", bug_id, (bug.id for bug in bugs())))


def known(bug_id: str) -> Bug | None:
    """A file from a later release may name a bug that this one does not know."""
    for bug in bugs():
        if bug.id == bug_id:
            return bug
    return None


def workarounds(bug_ids: Iterable[str]) -> dict[str, str]:
    """The setting of each of these bugs whose fix is a workaround. A later release's ids are passed over."""
    settings = {}
    for bug in map(known, bug_ids):
        if bug and bug.fix and bug.fix.setting:
            settings[bug.id] = bug.fix.setting
    return settings


def name_fixes(bug_ids: Iterable[str]) -> str:
    """The ids for a sentence, each workaround with its setting."""
    names = []
    for bug_id in dict.fromkeys(bug_ids):
        setting = workarounds([bug_id]).get(bug_id)
        names.append(f"{bug_id} (a workaround: {setting})" if setting else bug_id)
    return " and ".join(names)


@functools.lru_cache(maxsize=16)  # in a log, every rank prints the same error
def signed_by(error: str) -> tuple[Bug, ...]:
    """The bugs whose signature is in an error's type and message."""
    return tuple(bug for bug in bugs() if bug.signed(error))


def candidates(error: str, context: str) -> list[Bug]:
    """The bugs that an error can be. Clues decide; without any, the bug that needs none is the likeliest."""

    def clues(bug: Bug) -> int:
        return sum(bool(re.search(clue, context) or re.search(clue, error)) for clue in bug.clues)

    # A bug whose error is a common one has clues, and without any of them the error is no evidence for it.
    signed = signed_by(error)
    supported = [bug for bug in signed if clues(bug) or not bug.clues]
    if not supported:
        return []
    overruled: set[str] = set()
    for bug in supported:
        overruled.update(bug.overrules)
    possible = supported if overruled or any(map(clues, signed)) else signed
    remaining = [bug for bug in possible if bug.id not in overruled]
    # Without a clue, a slip in the script is likelier than a fault of one option in some releases.
    return sorted(remaining, key=lambda bug: (-clues(bug), bool(bug.clues), bool(bug.affected) and not clues(bug)))
