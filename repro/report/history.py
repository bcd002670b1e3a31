"""The table of bugs by release, for the terminal and as JSON."""

from __future__ import annotations

from typing import Any

from ..core.text import printable, wrap
from ..versions.trial import History, Result, Sighting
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
    for sighting in history.sightings:
        if sighting.trial.version not in header:
            header.append(sighting.trial.version)
        bugs.setdefault(sighting.bug, [sighting.bug]).append(MARKS[sighting.trial.result] + "!" * sighting.surprising)
    rows = [header, *bugs.values()]
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    lines = []
    for row in rows:
        padded = map(str.ljust, row, widths)
        lines.append(f"| {' | '.join(padded)} |")
    return "\n".join(lines)


def _remark(sighting: Sighting) -> str:
    expected = "the bug" if sighting.affected else "no bug"
    said = f"the catalogue expects {expected}; " if sighting.surprising else ""
    text = f"{sighting.bug} on {sighting.trial.version}: {said}{sighting.trial.seen.detail}"
    return f"{wrap(text)}\n  {printable(str(sighting.trial.log))}"


def text(history: History) -> str:
    sightings = history.sightings
    remarks = []
    agree = disagree = untested = 0
    for sighting in sightings:
        if sighting.surprising:
            disagree += 1
        elif sighting.trial.result in (Result.GOOD, Result.BAD):
            agree += 1
        else:
            untested += 1
        if sighting.surprising or sighting.trial.result in (Result.CHANGED, Result.SKIPPED):
            remarks.append(_remark(sighting))
    summary = (
        f"against the catalogue: {agree} agree, {disagree} disagree, "
        f"{untested} prove nothing\nlogs: {printable(str(sightings[0].trial.log.parent))}"
    )
    return "\n\n".join([table(history), *remarks, summary])


def _run_fields(sighting: Sighting) -> dict[str, Any]:
    verdict = {"bug": sighting.bug, "affected": sighting.affected, "surprising": sighting.surprising}
    return verdict | trial_fields(sighting.trial)


def fields(history: History) -> dict[str, Any]:
    return {"kind": "history", "package": history.package, "runs": list(map(_run_fields, history.sightings))}
