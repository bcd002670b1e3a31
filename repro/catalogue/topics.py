"""The catalogue in groups, for a reader."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ..core.outcome import Verdict
from .entry import Bug, Subject

# For an entry that names no topic, the first of these that is in its id decides.
_BY_ID = (
    (r"^join-", Subject.JOIN),
    (r"^python-reducer|compile", Subject.COMPILE),
    (r"[fh]sdp|^shard-", Subject.FSDP),
    (r"checkpoint|recomputation", Subject.CHECKPOINTS),
    (r"unscale|not-finite", Subject.PRECISION),
    (r"static-graph|unused|bucket|all-reduce|buffer-broadcast", Subject.DDP),
    (r"sample|-data$|batches$|split|noise|generator|evaluation", Subject.DATA),
)


def topic(bug: Bug) -> Subject:
    if bug.topic:
        return bug.topic
    for pattern, found in _BY_ID:
        if re.search(pattern, bug.id):
            return found
    return {Verdict.HANG: Subject.COLLECTIVES, Verdict.CRASH: Subject.DDP}.get(bug.symptom, Subject.LOOP)


def grouped(bugs: Iterable[Bug]) -> dict[Subject, list[Bug]]:
    """In the order of ``Subject``, without the empty ones."""
    groups: dict[Subject, list[Bug]] = {each: [] for each in Subject}
    for bug in bugs:
        groups[topic(bug)].append(bug)
    return {each: members for each, members in groups.items() if members}
