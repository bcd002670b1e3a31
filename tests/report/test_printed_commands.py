"""The command that a summary prints for a bug cures each of that bug's cells."""

import os
import subprocess
import sys

import pytest

from repro.catalogue import prediction
from repro.core.cell import Cell
from repro.core.outcome import Attempt, Environment, Fixed, Outcome, Prediction, Results, Verdict
from repro.matrix.export.script import script
from repro.matrix.suites import load_suite
from repro.report import summary


def results_of(outcomes):
    return Results(Environment("2.13.0"), "join", tuple(outcomes), len(outcomes))


def outcome(cell, verdict, bug=None, hidden=(), fixes=()):
    fixed = Fixed(fixes, Attempt(Verdict.MATCH)) if fixes else None
    return Outcome(cell, Prediction(verdict, bug), Attempt(verdict), "gloo", "cpu", bug, fixed, hidden=hidden)


def test_a_bug_counts_the_cells_where_another_shows_first_and_prints_all_that_they_need():
    ran = [
        outcome(Cell(), Verdict.MATCH),
        outcome(Cell(static_graph=True), Verdict.HANG, "loud", fixes=("loud",)),
        outcome(Cell(optimizer="zero"), Verdict.MISMATCH, "quiet", fixes=("quiet",)),
        outcome(Cell(static_graph=True, optimizer="zero"), Verdict.HANG, "loud", ("quiet", "rare"), ("loud", "quiet")),
    ]
    found = {bug.id: (bug.cells, bug.trigger, bug.fixes) for bug in summary.by_bug(results_of(ran))}
    assert found["loud"] == ("2 cells (hang)", "static_graph", ["loud", "quiet"])
    assert found["quiet"] == (
        "2 cells (1 mismatch, 1 where another bug shows first)",
        "optimizer=zero",
        ["quiet", "loud"],
    )
    assert found["rare"][0] == "1 cell (another bug shows first)"


def kinds_of_join(prover):
    """For each bug and each company of other bugs that it keeps: a cell, and the fixes of the bug's command."""
    ran, stack = [], prover.launcher.environment
    for cell in load_suite(name="join").cells():
        expected, traits = prover.predict(cell), prover.traits(cell)
        if bug := expected.bug:
            hidden, fixes = (find(bug, cell, traits, stack) for find in (prediction.hidden_behind, prediction.cure))
            ran.append(outcome(cell, expected.verdict, bug, hidden, fixes))
    kinds = {frozenset(each.bugs): each.cell for each in ran}
    commands = {bug.id: bug.fixes for bug in summary.by_bug(results_of(ran))}
    return [(cell, commands[bug]) for bugs, cell in kinds.items() for bug in sorted(bugs)]


def test_the_command_cures_a_cell_of_each_kind(prover):
    kinds = {(cell, frozenset(fixes)): fixes for cell, fixes in kinds_of_join(prover)}
    verdicts = {(cell.id, *fixes): prover.attempt(cell, fixes).verdict for (cell, _), fixes in kinds.items()}
    assert len(verdicts) > 10
    assert verdicts == dict.fromkeys(verdicts, Verdict.MATCH)


@pytest.mark.suites
def test_the_command_cures_an_exported_script_of_each_kind(prover, tmp_path):
    kinds = kinds_of_join(prover)
    assert len(kinds) > 10
    for cell, fixes in kinds:
        (tmp_path / "train.py").write_text(script(cell))
        command = [sys.executable, "-m", "repro", "fix", *fixes, "--", sys.executable, "train.py"]
        environ = {**os.environ, "TMPDIR": str(tmp_path)}
        done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)
        assert (done.returncode, "rank 0: match" in done.stdout) == (0, True), (
            cell.id,
            fixes,
            done.stdout,
            done.stderr,
        )
