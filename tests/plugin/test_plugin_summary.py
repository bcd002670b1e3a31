"""What pytest prints about cells that match only with a fix. test_plugin.py has the same on real ranks."""

import pytest

# Stands in for the ranks, so that all 324 cells of the core suite take a second.
CONFTEST = """
import repro.matrix.prover
import repro.plugin
from repro.core.outcome import Attempt, Fixed, Outcome, Prediction, Verdict

class Prover:
    def __init__(self, launcher, folders):
        pass

    def predict(self, cell):
        return Prediction(Verdict.MATCH)

    def prove(self, cell):
        match = Attempt(Verdict.MATCH)
        if cell.static_graph and cell.skips_sync:
            bug = "static-graph-accumulation"
        elif not cell.static_graph and cell.find_unused_parameters and cell.checkpointing == "reentrant":
            bug = "checkpoint-ready-twice"
        else:
            return Outcome(cell, self.predict(cell), match, "gloo", "cpu")
        return Outcome(cell, self.predict(cell), Attempt(Verdict.CRASH), "gloo", "cpu", bug, Fixed((bug,), match))

repro.matrix.prover.Prover = Prover
repro.plugin.preflight = lambda launcher: None
"""
TESTS = """
import pytest
from repro.plugin import cells

@pytest.mark.parametrize("cell", cells())
def test_cell(prove, cell):
    prove(cell)
"""


@pytest.fixture
def run(pytester):
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(TESTS)
    return lambda *options: pytester.runpytest_subprocess("-p", "repro.plugin", "--ddp-backend=gloo", "-q", *options)


@pytest.mark.parametrize("options", [(), ("-n", "2")], ids=["one process", "xdist"])
def test_the_summary_names_each_bug_and_its_fix_once(run, options):
    result = run(*options)
    result.assert_outcomes(passed=324)
    result.stdout.fnmatch_lines(
        [
            "*= ddp-repro: cells that match only with a fix =*",
            "checkpoint-ready-twice: 27 cells (crash without the fix)",
            "  workaround  sets use_reentrant=False*",
            "  use it: ddp-repro fix checkpoint-ready-twice -- LAUNCH COMMAND",
            "static-graph-accumulation: 72 cells (crash without the fix)",
            "  fix  learns the graph*",
            "  use it: ddp-repro fix static-graph-accumulation -- LAUNCH COMMAND",
            "324 passed*",
        ],
        consecutive=True,
    )


def test_there_is_no_summary_if_no_cell_needed_a_fix(run):
    result = run("-k", "accumulate1 and not find_unused_parameters")
    assert result.ret == 0
    result.stdout.no_fnmatch_line("*ddp-repro*")
