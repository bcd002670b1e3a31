"""The catalogue, for the terminal and as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from .. import reproductions
from ..catalogue import Bug
from ..text import WIDTH, labelled, wrap


def versions(bug: Bug) -> str:
    each = (f"{a.package}{a.releases}" if a.releases else f"every release of {a.package}" for a in bug.affected)
    return "; ".join(each) or "not tied to a release"


def original_stack(bug: Bug) -> str:
    if not bug.original:
        return ""
    stack = bug.original
    return f"Python {stack.python} with {', '.join(stack.requirements)}, as of {stack.as_of}. {stack.note}".strip()


def reproducible(bug: Bug) -> bool:
    return bug.id in reproductions.available()


def listing(bugs: Sequence[Bug]) -> str:
    lines = []
    for bug in bugs:
        marks = ", ".join([bug.symptom, *["run"] * reproducible(bug), *["fix"] * bool(bug.fix)])
        lines += [f"{bug.id}  {marks:>{max(0, WIDTH - len(bug.id) - 2)}}", wrap(bug.title, "  ")]
    legend = "`ddp-repro bugs BUG` shows one. `ddp-repro run BUG` reproduces one marked run; fix marks a patch."
    return "\n".join([*lines, "", wrap(legend)])


def details(bug: Bug) -> str:
    rows = [
        ("symptom", str(bug.symptom)),
        ("cause", bug.cause),
        ("trigger", bug.trigger),
        ("versions", versions(bug)),
        ("advice", bug.advice),
        ("fix", bug.fix.summary if bug.fix else "no patch; follow the advice"),
        ("cost", bug.fix.cost if bug.fix else ""),
        ("original", original_stack(bug)),
        *(("link", link) for link in bug.links),
        ("run", f"ddp-repro run {bug.id}" if reproducible(bug) else ""),
        ("patch", f"ddp-repro bugs {bug.id} --patch" if bug.fix else ""),
    ]
    return f"{wrap(f'{bug.id}: {bug.title}')}\n{labelled(rows)}"


def fields(bug: Bug) -> dict[str, Any]:
    return {
        **{name: getattr(bug, name) for name in ("id", "title", "symptom", "cause", "trigger", "advice", "links")},
        "affected": [dataclasses.asdict(affected) for affected in bug.affected],
        "fix": bug.fix and {"summary": bug.fix.summary, "cost": bug.fix.cost},
        "original": bug.original and dataclasses.asdict(bug.original),
        "reproduction": reproducible(bug),
    }
