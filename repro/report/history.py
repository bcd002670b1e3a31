"""The table of bugs by release, for the terminal and as JSON."""

from __future__ import annotations

from typing import Any

from ..core.text import printable, wrap
from ..versions.trial import History, HistoryEntry, Result
from .bisect import trial_fields

MARKS = {
    Result.BAD: "bug",
    Result.GOOD: "match",
    Result.CHANGED: "other",
    Result.UNSUPPORTED: "n/a",
    Result.SKIPPED: "skip",
}


def table(history: History) -> str:
    """Markdown, padded so that it reads in a terminal too. ``!`` marks what the catalogue does not predict."""
    header = [history.package]
    bugs: dict[str, list[str]] = {}
    for entry in history.entries:
        if entry.trial.version not in header:
            header.append(entry.trial.version)
        bugs.setdefault(entry.bug, [entry.bug]).append(MARKS[entry.trial.result] + "!" * entry.surprising)
    rows = [header, *bugs.values()]
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    lines = []
    for row in rows:
        padded = map(str.ljust, row, widths)
        lines.append(f"| {' | '.join(padded)} |")
    return "\n".join(lines)


def _remark(entry: HistoryEntry) -> str:
    expected = "the bug" if entry.affected else "no bug"
    said = f"the catalogue expects {expected}; " if entry.surprising else ""
    text = f"{entry.bug} on {entry.trial.version}: {said}{entry.trial.seen.detail}"
    return f"{wrap(text)}\n  {printable(str(entry.trial.log))}"


def text(history: History) -> str:
    entries = history.entries
    remarks = []
    agree = disagree = untested = 0
    for entry in entries:
        if entry.surprising:
            disagree += 1
        elif entry.trial.result in (Result.GOOD, Result.BAD):
            agree += 1
        else:
            untested += 1
        if entry.surprising or entry.trial.result in (Result.CHANGED, Result.SKIPPED):
            remarks.append(_remark(entry))
    summary = (
        f"against the catalogue: {agree} agree, {disagree} disagree, "
        f"{untested} untested\nlogs: {printable(str(entries[0].trial.log.parent))}"
    )
    return "\n\n".join([table(history), *remarks, summary])


def _run_fields(entry: HistoryEntry) -> dict[str, Any]:
    verdict = {"bug": entry.bug, "affected": entry.affected, "surprising": entry.surprising}
    return verdict | trial_fields(entry.trial)


def fields(history: History) -> dict[str, Any]:
    return {"kind": "history", "package": history.package, "runs": list(map(_run_fields, history.entries))}
