"""Matrix results and their comparison, for a terminal of 80 columns or a pipe."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rich.text import Text

from ..core.cell import Cell
from ..core.outcome import Results, Verdict
from ..core.parity import first_difference
from ..core.projection import Drift
from ..core.text import WIDTH, labelled, printable, shortened, some, wrap
from ..matrix.changes import Changes, Pair, state
from . import headline, summary

_SHOWN_OF_A_KIND = 3  # enough to see what they share; the JSON has them all
_LONGEST_REASON = 600  # about eight lines, so that three still fit a screen


def command_lines(words: Sequence[str], indent: str) -> str:
    """A shell command, folded with backslashes so that it can be pasted."""
    lines = [indent + words[0]]
    for word in words[1:]:
        if len(lines[-1]) + len(word) + 3 > WIDTH:
            lines[-1] += " \\"
            lines.append(f"{indent}  {word}")
        else:
            lines[-1] += f" {word}"
    return printable("\n".join(lines))


def _cell_name(cell: Cell, indent: str = "") -> str:
    """An id can be longer than a line, so it breaks at its hyphens."""
    lines = [indent]
    for part in printable(cell.id).replace("-", "-\0").split("\0"):
        if len(lines[-1]) + len(part) > WIDTH:
            lines.append(indent + "  ")
        lines[-1] += part
    return "\n".join(lines)


def _surprises(results: Results) -> Iterator[Text]:
    kinds = defaultdict(list)
    for outcome in results.outcomes:
        if not outcome.as_expected:
            kinds[outcome.surprise].append(outcome)
    commands = summary.rerun_words(results) if kinds else {}
    for surprise, outcomes in kinds.items():
        yield Text(wrap(f"{surprise}: {summary.count(len(outcomes))}", "SURPRISE  "), "bold red")
        for number, outcome in enumerate(outcomes):
            seen = outcome.attempt if outcome.final.verdict is Verdict.MATCH else outcome.final
            difference = first_difference(seen.measures)
            reason = shortened(seen.reason, _LONGEST_REASON)
            rows = [(str(seen.verdict), reason), ("parameters", some(difference.parameters) if difference else "")]
            details = labelled(rows) if number < _SHOWN_OF_A_KIND else ""
            lines = _cell_name(outcome.cell, "  "), details, command_lines(commands[outcome.cell], "    ")
            yield Text("\n".join(filter(None, lines)) + "\n")


def _with_its_command(rows: list[tuple[str, str]], bug: summary.BugSummary) -> str:
    """The command is folded by itself, since one that is wrapped as text cannot be pasted."""
    if bug.fix_kind == "advice":
        return labelled(rows)
    above, _, last = labelled([*rows, ("use it", "_")]).rpartition("\n")
    label = last.removesuffix("_")
    words = ["ddp-repro", "fix", *map(shlex.quote, bug.fixes), "-- python train.py"]
    return f"{above}\n{label}{command_lines(words, ' ' * len(label)).lstrip()}"


def _sections(results: Results) -> Iterator[Text]:
    yield Text(wrap(summary.what_ran(results)) + "\n")
    yield Text(wrap(headline.answer(results)) + "\n", "bold")
    yield from _surprises(results)
    for bug in summary.by_bug(results):
        yield Text(wrap(f"{bug.id}: {bug.cells}"), "bold yellow")
        rows = [("what", bug.title), ("trigger", bug.trigger), (bug.fix_kind, bug.fix)]
        yield Text(_with_its_command(rows, bug) + "\n")
    unsupported: Counter[str] = Counter()
    notes: Counter[str] = Counter()
    for outcome in results.outcomes:
        notes.update(outcome.final.notes)
        if outcome.attempt.verdict is Verdict.UNSUPPORTED:
            unsupported[outcome.attempt.reason] += 1
    for heading, texts in (("unsupported", unsupported), ("notes", notes)):
        if texts:
            yield Text(f"{heading}:", "bold")
            yield Text(labelled((summary.count(number), text) for text, number in texts.items()) + "\n")
    if figures := headline.closeness(results):
        yield Text("Worst gradient error of a match:", "bold")
        yield Text(labelled((figure.error, figure.covers) for figure in figures) + "\n")
    fine = results.complete and all(outcome.as_expected for outcome in results.outcomes)
    yield Text(wrap(f"{summary.totals(results)} ({results.seconds:.0f} s)"))
    # A failure that was predicted is still no reason for green, and nor is a run that proved nothing.
    proved = any(outcome.attempt.verdict is Verdict.MATCH for outcome in results.outcomes)
    colour = "bold green" if proved and not headline.failing(results) else "bold yellow"
    yield Text(wrap(summary.conclusion(results)), colour if fine else "bold red")


def matrix_report(results: Results) -> Text:
    return Text("\n").join(_sections(results))


def _changes(heading: str, pairs: Sequence[Pair], style: str) -> Iterator[Text]:
    kinds = defaultdict(list)
    for was, now in pairs:
        kinds[f"{state(was)} -> {state(now)}"].append(now)
    if pairs:
        yield Text(f"{heading}: {summary.count(len(pairs))}", style)
    for change, outcomes in kinds.items():
        more = len(outcomes) - _SHOWN_OF_A_KIND
        lines = [wrap(change, "  ")]
        for outcome in outcomes[:_SHOWN_OF_A_KIND]:
            lines.append(_cell_name(outcome.cell, "    "))
        if more > 0:
            lines.append(f"    and {more} more")
        yield Text("\n".join(lines) + "\n")


def _drifts(drifted: Mapping[Cell, Drift]) -> Iterator[Text]:
    if not drifted:
        return
    yield Text(f"drifted: {summary.count(len(drifted))}", "bold red")
    lines = [wrap("The same weights and batches give other gradients, by more than rounding.", "  ")]
    for cell in sorted(drifted, key=lambda cell: -drifted[cell].error)[:_SHOWN_OF_A_KIND]:
        rows = [("  size", str(drifted[cell])), ("  parameters", some(drifted[cell].parameters))]
        lines += [_cell_name(cell, "  "), labelled(rows)]
    if len(drifted) > _SHOWN_OF_A_KIND:
        lines.append(f"  and {len(drifted) - _SHOWN_OF_A_KIND} more, which --json lists")
    yield Text("\n".join(lines) + "\n")


def _numbers_compared(changes: Changes) -> Iterator[Text]:
    if changes.agree:
        loosest = 100 * max(agreement.within for agreement in changes.agree.values())
        where = " in the least exact of them" if len(changes.agree) > 1 else ""
        agree = f"The gradients agree within rounding in {summary.count(len(changes.agree))}."
        yield Text(wrap(f"{agree} A change of under {loosest:.2g}% would pass for rounding{where}."))
    for reason, number in Counter(changes.not_compared.values()).items():
        yield Text(wrap(f"The numbers were not compared in {summary.count(number)}: {reason}."), "bold yellow")


def comparison_report(old: Results, new: Results, changes: Changes) -> Text:
    counts = {
        "newly broken": len(changes.newly_broken),
        "newly fixed": len(changes.newly_fixed),
        "changed": len(changes.changed),
        "unchanged": changes.unchanged,
        "drifted": len(changes.drifted),
    }
    if changes.not_compared:  # or "0 drifted" would read as a result
        counts["with gradients not compared"] = len(changes.not_compared)
    lines = [
        Text(wrap(summary.what_ran(old), "old  ")),
        Text(wrap(summary.what_ran(new), "new  ") + "\n"),
        *_changes("newly broken", changes.newly_broken, "bold red"),
        *_drifts(changes.drifted),
        *_changes("newly fixed", changes.newly_fixed, "bold green"),
        *_changes("changed", changes.changed, "bold yellow"),
        Text(wrap(", ".join(f"{number} {name}" for name, number in counts.items()))),
        *_numbers_compared(changes),
    ]
    if changes.only_old or changes.only_new:
        lines.append(
            Text(f"Not compared: {changes.only_old} only in the old file, {changes.only_new} only in the new.")
        )
    return Text("\n").join(lines)
