"""``matrix --expect match``, on the session's fork server wherever the stack is the real one."""

import contextlib
import json

import pytest

from repro.cli import matrix, ranks
from repro.core.errors import BackendBroken

SUITE = "suites:\n  small:\n    framework: torch\n    static_graph: true\n    accumulate_grad_batches: [1, 2]\n"
GATE = ("matrix", "--matrix", "small.yaml", "--expect", "match")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "small.yaml").write_text(SUITE)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def real(folder, launcher, monkeypatch):
    monkeypatch.setattr(ranks, "launcher_for", lambda *_: contextlib.nullcontext(launcher))
    return folder


def test_a_known_crash_fails_the_gate_through_shards_merge_resume_and_report(real, cli):
    assert [cli(*GATE, "--shard", f"{n}/2", "--json", f"{n}.json")[0] for n in (1, 2)] == [0, 1]
    assert cli("merge", "1.json", "2.json", "--json", "all.json")[0] == 1
    document = json.loads((real / "all.json").read_text())
    crash = document["results"].pop()
    assert (crash["verdict"], crash["bug"], crash["fixed"]) == ("crash", "static-graph-accumulation", None)
    assert "Expected match, without fixes: 1 cell did not." in cli("report", "all.json")[1]

    (real / "part.json").write_text(json.dumps(document))
    status, _, errors = cli("matrix", "--resume", "part.json", "--expect", "catalogue")
    assert (status, "ran with --expect match" in errors) == (2, True)
    assert cli("matrix", "--resume", "part.json")[0] == 1

    assert cli("matrix", "--matrix", "small.yaml", "--shard", "2/2", "--json", "fixed.json")[0] == 0
    assert "Use one for all shards" in cli("merge", "1.json", "fixed.json")[2]
    status, output, _ = cli("compare", "fixed.json", "2.json")
    assert (status, "0 newly broken, 0 newly fixed, 0 changed, 1 unchanged" in output) == (0, True)


def test_no_cell_that_can_run_is_no_pass(real, cli):
    (real / "small.yaml").write_text("suites:\n  small:\n    framework: torch\n    strategy: hsdp\n")
    assert cli(*GATE, "--shard", "1/1", "--json", "1.json")[0] == 125
    assert cli("merge", "1.json")[0] == 125


def test_a_failed_preflight_is_a_skip(real, cli, monkeypatch):
    def broken(*_):
        raise BackendBroken("gloo does not work")

    monkeypatch.setattr(matrix, "preflight", broken)
    assert (cli(*GATE)[0], cli(*GATE[:3])[0]) == (125, 3)


@pytest.mark.parametrize(("code", "status"), [("import torch.no_such_part", 125), ("misnamed = 1", 128)])
def test_a_model_that_the_stack_cannot_load_is_a_skip_and_a_misnamed_one_is_bad_input(real, cli, code, status):
    (real / "gated.py").write_text(code)
    (real / "small.yaml").write_text("suites:\n  small:\n    framework: torch\n    workload: gated:factory\n")
    assert cli(*GATE)[0] == status


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ("--only framework=accelerate", "selects no cells"),
        ("--only static_grpah=true", "Did you mean"),
        ("--matrix absent.yaml", "absent.yaml"),
        ("--expect=mach", "invalid choice"),
        ("--job 1", "unrecognized arguments"),
    ],
)
def test_bad_input_stops_git_bisect_and_blames_no_commit(folder, cli, mistake, said):
    status, _, errors = cli(*GATE, *mistake.split())
    assert (status, said in errors) == (128, True)


def test_a_fault_of_the_gate_itself_blames_no_commit(real, cli, monkeypatch):
    monkeypatch.setattr(matrix, "preflight", lambda *_: 1 / 0)
    status, _, errors = cli(*GATE)
    assert (status, "ZeroDivisionError" in errors) == (128, True)


@pytest.mark.launches
@pytest.mark.parametrize("package", ["torch", "accelerate"])
def test_a_commit_that_does_not_import_is_a_skip(folder, cli, monkeypatch, package):
    (folder / package).mkdir()
    (folder / package / "__init__.py").write_text("def broken(:\n")
    (folder / "small.yaml").write_text("suites:\n  small:\n    framework: [accelerate, torch]\n")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    status, _, errors = cli(*GATE)
    assert (status, f"cannot import {package}" in errors) == (125, True)
