"""The table of bugs by release, for the terminal and as JSON."""

from __future__ import annotations

from typing import Any

from ..text import printable, wrap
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
    versions = dict.fromkeys(sighting.trial.version for sighting in history.sightings)
    bugs: dict[str, list[str]] = {}
    for sighting in history.sightings:
        bugs.setdefault(sighting.bug, [sighting.bug]).append(MARKS[sighting.trial.result] + "!" * sighting.surprising)
    rows = [[history.package, *versions], *bugs.values()]
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(cell.ljust(width) for cell, width in zip(row, widths))} |" for row in rows)


def _remark(sighting: Sighting) -> str:
    expected = "the bug" if sighting.affected else "no bug"
    said = f"the catalogue expects {expected}; " if sighting.surprising else ""
    text = f"{sighting.bug} on {sighting.trial.version}: {said}{sighting.trial.seen.detail}"
    return f"{wrap(text)}\n  {printable(str(sighting.trial.log))}"


def text(history: History) -> str:
    sightings = history.sightings
    odd = [each for each in sightings if each.surprising or each.trial.result in (Result.CHANGED, Result.SKIPPED)]
    surprises = sum(each.surprising for each in sightings)
    untested = sum(each.trial.result not in (Result.GOOD, Result.BAD) and not each.surprising for each in sightings)
    summary = (
        f"against the catalogue: {len(sightings) - surprises - untested} agree, {surprises} disagree, "
        f"{untested} prove nothing\nlogs: {printable(str(sightings[0].trial.log.parent))}"
    )
    return "\n\n".join([table(history), *map(_remark, odd), summary])


def fields(history: History) -> dict[str, Any]:
    runs = [
        {"bug": each.bug, "affected": each.affected, "surprising": each.surprising, **trial_fields(each.trial)}
        for each in history.sightings
    ]
    return {"package": history.package, "runs": runs}
