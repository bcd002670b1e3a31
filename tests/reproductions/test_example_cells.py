"""A bug without a script is reproduced by its example cell."""

import shlex

import pytest

from repro import catalogue
from repro.core.outcome import Verdict
from repro.matrix.choices import one_cell
from repro.matrix.reproduce import reproduce
from repro.report.bugs import export_command

EXAMPLES = [bug for bug in catalogue.bugs() if bug.example]


def test_each_example_is_predicted_to_show_its_own_bug(prover):
    here = [bug for bug in EXAMPLES if bug.affects(prover.launcher.environment)]
    assert {bug.id: prover.predict(one_cell(bug.example_filters)).bug for bug in here} == {
        bug.id: bug.id for bug in here
    }


def test_an_example_fails_and_matches_once_fixed(launcher):
    bug = catalogue.find("join-comm-hook")
    unfixed, fixed = (reproduce(bug, fix=fix, launcher=launcher) for fix in (False, True))
    assert (unfixed.attempt.verdict, unfixed.bug, unfixed.as_expected) == (Verdict.MISMATCH, bug.id, True)
    assert (fixed.attempt.verdict, fixed.bug, fixed.as_expected) == (Verdict.MATCH, None, True)


@pytest.mark.suites
@pytest.mark.parametrize("bug", EXAMPLES, ids=lambda bug: bug.id)
def test_every_example_is_as_predicted(launcher, bug):
    for fix in (False, True) if bug.fix else (False,):
        (outcome,) = reproduce(bug, fix=fix, launcher=launcher).outcomes
        assert outcome.surprise == "", outcome.attempt.reason


def test_bugs_shows_a_command_that_exports_the_example(cli):
    command = export_command(catalogue.find("join-zero-stale-shard"))
    assert command in " ".join(cli("bugs", "join-zero-stale-shard")[1].split())
    status, script, _ = cli(*shlex.split(command)[1:])
    assert (status, "ZeroRedundancyOptimizer" in script, "Join(" in script) == (0, True, True)
