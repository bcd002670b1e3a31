"""The catalogue, for the terminal and as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from .. import reproductions
from ..catalogue import Bug, by_topic
from ..core.text import WIDTH, labelled, wrap


def versions(bug: Bug) -> str:
    ranges = []
    for affected in bug.affected:
        if affected.releases:
            ranges.append(f"{affected.package}{affected.releases}")
        else:
            ranges.append(f"every release of {affected.package}")
    return "; ".join(ranges) or "not tied to a release"


def original_stack(bug: Bug) -> str:
    if not bug.original:
        return ""
    stack = bug.original
    return f"Python {stack.python} with {', '.join(stack.requirements)}, as of {stack.as_of}. {stack.note}".strip()


def reproducible(bug: Bug) -> bool:
    return bool(bug.example) or bug.id in reproductions.available()


def export_command(bug: Bug) -> str:
    """What writes the script of a bug that has only an example cell."""
    return f"ddp-repro export --only {' '.join(bug.example_filters)}" if bug.example else ""


def symptoms(bug: Bug) -> str:
    return " or ".join(bug.symptoms)


def unreported(bug: Bug) -> bool:
    """A fault of a library, not of a script, for which no upstream report is known."""
    return bool(bug.affected) and not bug.links


def listing(bugs: Sequence[Bug]) -> str:
    lines = []
    for topic, members in by_topic(bugs).items():
        lines.append(f"{topic.value}\n{'-' * len(topic.value)}")
        for bug in members:
            marks = ", ".join([bug.symptom, *["run"] * reproducible(bug), *([bug.fix.kind] if bug.fix else [])])
            lines += [f"{bug.id}  {marks:>{max(0, WIDTH - len(bug.id) - 2)}}", wrap(bug.title, "  ")]
        lines.append("")
    legend = (
        "`ddp-repro bugs BUG` shows one. `ddp-repro run BUG` reproduces one marked run; fix marks a patch, and "
        "workaround one that changes a setting for you."
    )
    return "\n".join([*lines, wrap(legend)])


def details(bug: Bug) -> str:
    rows = [
        ("symptom", symptoms(bug)),
        ("cause", bug.cause),
        ("trigger", bug.trigger),
        ("versions", versions(bug)),
        ("advice", bug.advice),
        *(("", f"With {framework}: {cure}") for framework, cure in bug.cures),
        (bug.fix.kind, bug.fix.description) if bug.fix else ("fix", "no patch; follow the advice"),
        ("cost", bug.fix.cost if bug.fix else ""),
        ("it needs", f"torch{bug.fix.releases}" if bug.fix and bug.fix.releases else ""),
        ("original", original_stack(bug)),
        *(("link", link) for link in bug.links),
        ("upstream", "no report found" if unreported(bug) else ""),
        ("run", f"ddp-repro run {bug.id}" if reproducible(bug) else ""),
        ("script", export_command(bug)),
        ("patch", f"ddp-repro bugs {bug.id} --patch" if bug.fix else ""),
    ]
    return f"{wrap(f'{bug.id}: {bug.title}')}\n{labelled(rows)}"


def fields(bug: Bug) -> dict[str, Any]:
    return {
        "id": bug.id,
        "title": bug.title,
        "symptom": bug.symptom,
        "topic": bug.topic.value,
        "cause": bug.cause,
        "trigger": bug.trigger,
        "advice": bug.advice,
        "links": bug.links,
        "affected": [dataclasses.asdict(affected) for affected in bug.affected],
        "fix": bug.fix
        and {
            "summary": bug.fix.description,
            "cost": bug.fix.cost,
            "kind": bug.fix.kind,
            "setting": bug.fix.setting or None,
        },
        "original": bug.original and dataclasses.asdict(bug.original),
        "reproduction": reproducible(bug),
    }
