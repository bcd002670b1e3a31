"""Reports of a results file that a release wrote. That file must open unchanged in every later one."""

import json
import shlex
from pathlib import Path

import pytest

from repro.cli.results import read_results
from repro.core.cell import Cell
from repro.core.outcome import Attempt, Outcome, Prediction, Verdict
from repro.matrix.suites import load_suite
from repro.report.document import to_document
from repro.report.triggers import trigger

SAVED = Path(__file__).parents[1] / "data" / "results-format-1.json"


@pytest.fixture
def edited(tmp_path):
    """A copy of the saved file, with fields of its first result, a plain match, replaced."""

    def edit(index=0, **fields):
        document = json.loads(SAVED.read_text())
        document["results"][index].update(fields)
        (tmp_path / "edited.json").write_text(json.dumps(document))
        return tmp_path / "edited.json"

    return edit


def test_a_file_of_format_1_opens_whole():
    saved = json.loads(SAVED.read_text())
    for result in saved["results"]:
        result["cell"] = {**Cell().settings(), **result["cell"]}  # an axis that came later has its default
    assert {"format": 1, **json.loads(json.dumps(to_document(read_results(SAVED))))} == saved


def test_a_matrix_file_of_format_1_gives_the_same_cells():
    cells = load_suite(SAVED.with_name("matrix-format-1.yaml")).cells()
    assert cells == [outcome.cell for outcome in read_results(SAVED).outcomes]


def test_failures_are_grouped_by_bug_within_80_columns(cli):
    status, output, _ = cli("report", SAVED)
    assert status == 0
    assert "static-graph-accumulation: 2 cells (crash)" in output
    assert "trigger  static_graph + accumulate_grad_batches=2" in output
    assert max(map(len, output.splitlines())) <= 80


def test_the_terminal_leads_with_what_fails_and_what_cures_it(cli):
    output = cli("report", SAVED)[1]
    assert output.split("\n\n")[1] == "2 of 8 cells fail on this stack: 2 crash. Fixes cure all 2."
    assert "ddp-repro fix static-graph-accumulation -- python train.py" in output
    assert "8 cells: 6 match, 2 match with fixes" in output
    assert output.endswith("All as predicted.\n")


@pytest.mark.parametrize(
    ("index", "fields", "words"),
    [
        (0, {"verdict": "mismatch", "bug": "unsharded-data"}, "Fixes cure 2. There is no fix, only advice, for 1."),
        (0, {"verdict": "hang"}, "2 crash, 1 hang. Fixes cure 2. No known bug explains 1."),
        (-1, {"fixed": None}, "A fix exists, but was not tried, for 1."),
        (-1, {"fixed": {"fixes": [], "verdict": "mismatch"}}, "Fixes were tried, and do not cure 1."),
    ],
)
def test_the_headline_claims_no_cure_that_was_not_seen(cli, edited, index, fields, words):
    assert words in " ".join(cli("report", edited(index, **fields))[1].split())


def test_the_worst_error_says_what_it_covers_and_hides_no_looser_bound(cli, edited):
    measure = {"comparison": "replay", "step": 1, "error": 3e-4, "bound": 5e-3}
    output = cli("report", edited(cell={"comm_hook": "fp16_compress"}, measures=[measure]))[1]
    words = " ".join(output.split())
    assert "against the same micro-batches on one device, in 7 cells (bound 1e-05) 3.0e-04 against" in words
    assert "in 1 cell with comm_hook=fp16_compress (looser bound 0.005)" in words
    assert "against one large batch, in 3 cells (bound 2e-05)" in words


def outcomes(failing):
    def outcome(cell):
        verdict, bug = (Verdict.CRASH, "x") if failing(cell) else (Verdict.MATCH, None)
        return Outcome(cell, Prediction(verdict), Attempt(verdict), "gloo", "cpu", bug)

    return [outcome(cell) for cell in load_suite().cells()]


@pytest.mark.parametrize(
    ("failing", "words"),
    [
        (
            lambda cell: cell.static_graph and cell.skips_sync,
            "static_graph + accumulate_grad_batches of 2 or more + no_sync (automatic or manual_no_sync)",
        ),
        (lambda cell: cell.precision != "32-true", "precision=16-mixed or bf16-mixed"),
        (
            lambda cell: cell.checkpointing == "reentrant" or (cell.find_unused_parameters and not cell.static_graph),
            "static_graph off + find_unused_parameters; or checkpointing=reentrant",
        ),
    ],
)
def test_the_trigger_is_worked_out_from_the_results(failing, words):
    assert trigger("x", outcomes(failing)) == words


def test_a_strategy_is_blamed_before_the_number_of_ranks_that_it_needs():
    sharded = Outcome(Cell(strategy="fsdp2"), Prediction(Verdict.MATCH), Attempt(Verdict.MATCH), "gloo", "cpu")
    cell = Cell(strategy="hsdp", world_size=4)
    hybrid = Outcome(cell, Prediction(Verdict.CRASH), Attempt(Verdict.CRASH), "gloo", "cpu", "x")
    assert trigger("x", [sharded, hybrid]) == "strategy=hsdp"


def test_the_trigger_names_a_setting_that_varied_but_was_never_off():
    ran = []
    for uneven_inputs in "join", "join_active":
        for optimizer, verdict, bug in ("local", Verdict.MATCH, None), ("zero", Verdict.HANG, "x"):
            cell = Cell(uneven_inputs=uneven_inputs, optimizer=optimizer)
            ran.append(Outcome(cell, Prediction(verdict), Attempt(verdict), "gloo", "cpu", bug))
    assert trigger("x", ran) == "optimizer=zero (every cell has uneven_inputs=join or join_active)"


def test_a_surprise_comes_first_with_the_command_that_runs_just_that_cell(cli, edited):
    output = cli("report", edited(verdict="hang", as_expected=False, surprise="expected match, got hang"))[1]
    assert output.index("SURPRISE  expected match, got hang") < output.index("static-graph-accumulation")
    assert max(map(len, output.splitlines())) <= 80
    command = shlex.split(output[output.index("ddp-repro matrix") :].split("\n\n")[0].replace("\\\n", ""))
    only = command[command.index("--only") + 1 :]
    assert load_suite(SAVED.with_name(command[3])).cells(only) == [Cell(framework="torch")]


def test_text_from_a_run_stays_text_in_the_terminal(cli, edited, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    path = edited(verdict="crash", as_expected=False, reason="[bold]a[/nope] \x1b]0;title\x07 :smile:")
    assert r"[bold]a[/nope] \x1b]0;title\x07 :smile:" in cli("report", path)[1]
    assert "\x1b[" in cli("report", path)[1]
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in cli("report", path)[1]


CURED = -1


@pytest.mark.parametrize(
    ("index", "fields", "status", "kind"),
    [
        (0, {}, 0, None),
        (0, {"verdict": "crash"}, 1, "newly_broken"),
        (0, {"verdict": "unsupported"}, 1, "newly_broken"),
        (CURED, {"fixed": {"fixes": [], "verdict": "mismatch", "max_error": 1}}, 1, "newly_broken"),
        (CURED, {"verdict": "mismatch"}, 1, "newly_broken"),
        (CURED, {"verdict": "match", "fixed": None, "bug": None}, 0, "newly_fixed"),
        (CURED, {"bug": "another"}, 0, "changed"),
    ],
)
def test_compare_sorts_changes_and_fails_only_on_a_regression(cli, edited, tmp_path, index, fields, status, kind):
    assert cli("compare", SAVED, edited(index, **fields), "--json", tmp_path / "out.json")[0] == status
    found = json.loads((tmp_path / "out.json").read_text())
    assert [name for name in ("newly_broken", "newly_fixed", "changed") if found[name]] == [kind] * bool(kind)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "has no 'format' field"),
        ('{"format": 2}', "Upgrade ddp-repro"),
        ('{"format": 1, "good": "1.4.0"}', "it lacks 'results'"),
        ('{"format": 1, "results": [3]}', "is not a results file"),
    ],
)
def test_a_file_that_is_not_results_exits_2(cli, tmp_path, content, message):
    (tmp_path / "other.json").write_text(content)
    for arguments in (["report"], ["report", "--html", tmp_path / "page.html"], ["compare", SAVED], ["merge"]):
        status, _, errors = cli(*arguments, tmp_path / "other.json")
        assert (status, message in errors) == (2, True), errors
