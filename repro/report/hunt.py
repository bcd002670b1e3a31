"""A hunt, for the terminal and as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.text import Text

from ..core.axes import spell
from ..core.cell import Cell
from ..core.text import labelled, shortened, wrap
from ..matrix.hunt.draws import features
from ..matrix.hunt.quarry import REPEATS, Family, Quarry
from . import summary
from .document import structure
from .summary import export_words
from .terminal import command_lines

_LONGEST_REASON = 300


def document(quarry: Quarry) -> dict[str, Any]:
    return {"kind": "hunt", **dataclasses.asdict(quarry)}


def from_document(fields: Mapping[str, Any]) -> Quarry:
    return structure(fields, Quarry)


def only_of(quarry: Quarry) -> list[str]:
    words = [*quarry.arguments, "--only"]
    return words[words.index("--only") + 1 : -1]


def trigger(cell: Cell) -> str:
    settings = [name if value is True else f"{name}={spell(value)}" for name, value in features(cell)]
    return " + ".join(settings) or "the plainest cell"


def progress(quarry: Quarry) -> str:
    so_far = f"{len(quarry.families)} families, {len(quarry.unexplained)} unexplained"
    return f"{quarry.seconds / 60:.1f} of {quarry.minutes:g} minutes: {summary.count(quarry.tried)}, {so_far}"


def what_ran(quarry: Quarry) -> str:
    hunt = summary.with_flags(f"Hunt with seed {quarry.seed}", quarry.arguments)
    return f"{hunt} on {summary.stack(quarry.environment)}"


def effort(quarry: Quarry) -> str:
    spent = f"{summary.count(quarry.tried)} tried, in {quarry.runs} runs and {quarry.seconds / 60:.1f} minutes"
    return f"{spent} of the {quarry.minutes:g} planned" if quarry.seconds < 60 * quarry.minutes else spent


def found(quarry: Quarry) -> str:
    families, unexplained = len(quarry.families), len(quarry.unexplained)
    if not quarry.tried:
        return "Nothing was proved: no cell ran."
    if not families and quarry.flaky:
        return "No failure came every time."
    if not families:
        inconclusive = sum(family.cells for family in quarry.inconclusive)
        but = f", but {inconclusive} proved nothing" if inconclusive else ""
        return f"No failure in {summary.count(quarry.tried)}{but}."
    known = f"The catalogue does not explain {unexplained}." if unexplained else "None is new to the catalogue."
    return f"{families} {'family' if families == 1 else 'families'} of failures. {known}"


def commands(family: Family) -> list[list[str]]:
    """The words of those that give a script which fails alike."""
    if family.cell.has_own_workload:
        return []
    if not family.fixes:
        return [export_words(family.cell)]
    return [
        [*export_words(family.cell), ">", "cell.py"],
        ["ddp-repro", "fix", *family.fixes, "--", "python", "cell.py"],
    ]


def _in_full(heading: str, family: Family, style: str) -> Iterator[Text]:
    yield Text(wrap(f"{heading}: {family.verdict} in {summary.count(family.cells)}"), style)
    rows = [("trigger", trigger(family.cell)), ("seen", shortened(family.reason, _LONGEST_REASON))]
    rows += [("bug", family.bug or ""), ("with fixes", ", ".join(family.fixes))]
    yield Text("\n".join([labelled(rows), *(command_lines(words, "  ") for words in commands(family)), ""]))


def _in_brief(heading: str, families: Sequence[Family]) -> Iterator[Text]:
    if families:
        yield Text(heading, "bold")
    for family in sorted(families, key=lambda family: -family.cells):
        yield Text(wrap(f"{family.bug or family.reason}: {summary.count(family.cells)} ({family.verdict})", "  "))
        yield Text(wrap(trigger(family.cell), "    "))
    if families:
        yield Text()


def text(quarry: Quarry) -> Text:
    unexplained = quarry.unexplained
    lines = [Text(wrap(what_ran(quarry)) + "\n")]
    for family in unexplained:
        lines += _in_full("NOT IN THE CATALOGUE", family, "bold red")
    for family in quarry.flaky:
        lines += _in_full(f"Came again in only {family.repeated} of {REPEATS} runs", family, "bold yellow")
    lines += _in_brief("Known bugs:", [family for family in quarry.families if family.bug])
    lines += _in_brief("Matched, although the catalogue expects a bug:", quarry.spared)
    lines += _in_brief("Proved nothing:", quarry.inconclusive)
    ending = Text(wrap(found(quarry)), "bold red" if unexplained else "bold green")
    return Text("\n").join([*lines, Text(effort(quarry)), ending])
