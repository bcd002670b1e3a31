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
from ..matrix.hunt.state import REPEATS, Family, HuntState
from . import summary
from .document import structure
from .summary import export_words
from .terminal import command_lines

_LONGEST_REASON = 300


def document(state: HuntState) -> dict[str, Any]:
    return {"kind": "hunt", **dataclasses.asdict(state)}


def from_document(fields: Mapping[str, Any]) -> HuntState:
    return structure(fields, HuntState)


def only_of(state: HuntState) -> list[str]:
    words = [*state.arguments, "--only"]
    return words[words.index("--only") + 1 : -1]


def trigger(cell: Cell) -> str:
    settings = [name if value is True else f"{name}={spell(value)}" for name, value in features(cell)]
    return " + ".join(settings) or "the plainest cell"


def progress(state: HuntState) -> str:
    so_far = f"{len(state.families)} families, {len(state.unexplained)} unexplained"
    return f"{state.seconds / 60:.1f} of {state.minutes:g} minutes: {summary.count(state.tried)}, {so_far}"


def what_ran(state: HuntState) -> str:
    hunt = summary.with_flags(f"Hunt with seed {state.seed}", state.arguments)
    return f"{hunt} on {summary.stack(state.environment)}"


def effort(state: HuntState) -> str:
    spent = f"{summary.count(state.tried)} tried, in {state.runs} runs and {state.seconds / 60:.1f} minutes"
    return f"{spent} of the {state.minutes:g} planned" if state.seconds < 60 * state.minutes else spent


def found(state: HuntState) -> str:
    families, unexplained = len(state.families), len(state.unexplained)
    if not state.tried:
        return "Nothing was proved: no cell ran."
    if not families and state.flaky:
        return "No failure came every time."
    if not families:
        inconclusive = sum(family.cells for family in state.inconclusive)
        but = f", but {inconclusive} proved nothing" if inconclusive else ""
        return f"No failure in {summary.count(state.tried)}{but}."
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


def text(state: HuntState) -> Text:
    unexplained = state.unexplained
    lines = [Text(wrap(what_ran(state)) + "\n")]
    for family in unexplained:
        lines += _in_full("NOT IN THE CATALOGUE", family, "bold red")
    for family in state.flaky:
        lines += _in_full(f"Came again in only {family.repeated} of {REPEATS} runs", family, "bold yellow")
    lines += _in_brief("Known bugs:", [family for family in state.families if family.bug])
    lines += _in_brief("Matched, although the catalogue expects a bug:", state.spared)
    lines += _in_brief("Proved nothing:", state.inconclusive)
    ending = Text(wrap(found(state)), "bold red" if unexplained else "bold green")
    return Text("\n").join([*lines, Text(effort(state)), ending])
