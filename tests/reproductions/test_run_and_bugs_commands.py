import ast
import dataclasses
import json
import os
import subprocess
import sys

import pytest

from repro import catalogue, cli, reproductions
from repro.core.outcome import Environment, Origin, Verdict
from repro.matrix import reproduce

STASHING = "weight-stashing-inplace"


@pytest.fixture
def command(launcher, monkeypatch, capsys, tmp_path):
    """The command line in this process, on the session's fork server. Gives its status, output and JSON."""
    monkeypatch.setattr("repro.cli.run.reproduce", lambda *a, **k: reproduce.reproduce(*a, **k, launcher=launcher))

    def run(*arguments):
        file = tmp_path / "result.json"
        status = cli.main([*arguments, "--json", str(file)])
        output = " ".join("".join(capsys.readouterr()).split())
        return status, output, json.loads(file.read_text()) if file.exists() else None

    return run


@pytest.fixture
def recatalogued(monkeypatch):
    def change(bug_id, **fields):
        bugs = [dataclasses.replace(bug, **fields) if bug.id == bug_id else bug for bug in catalogue.bugs()]
        monkeypatch.setattr(catalogue, "bugs", lambda: tuple(bugs))

    return change


def test_run_shows_every_variant_and_writes_the_first_at_the_top(command):
    status, output, result = command("run", STASHING)
    assert status == 0
    for text in ("report: crash", "swap-data: mismatch", "copy-into-data: match", f"ddp-repro run {STASHING} --fix"):
        assert text in output
    assert (result["format"], result["verdict"], result["bug"], result["max_error"]) == (1, "crash", STASHING, None)
    assert result["error"]["type"] == "RuntimeError"
    assert "modified by an inplace operation" in result["error"]["text"]
    assert {"torch", "lightning", "backend", "device"} <= set(result["environment"])
    assert result["variants"][1]["max_error"] > 0.1


def as_if_upstream_had_fixed_it(self, folder, train=reproduce.VariantExperiment.train):
    return train(type(self)(self.launcher, self._script, self._variant, [STASHING], 120), folder)


def test_run_advises_no_fix_where_the_bug_is_gone(command, monkeypatch):
    monkeypatch.setattr(reproduce.VariantExperiment, "train", as_if_upstream_had_fixed_it)
    _, output, result = command("run", STASHING)
    assert (result["verdict"], "The bug is gone" in output, "--fix" in output) == ("match", True, False)


@pytest.mark.parametrize("gone", [True, False])
def test_a_fix_is_offered_on_a_patched_stack_only_if_the_bug_is_still_there(command, launcher, monkeypatch, gone):
    patched = dataclasses.replace(launcher.environment, origins=(Origin("torch", commit="0" * 40),))
    monkeypatch.setattr(type(launcher), "environment", patched)
    if gone:
        monkeypatch.setattr(reproduce.VariantExperiment, "train", as_if_upstream_had_fixed_it)
    status, output, _ = command("run", STASHING, "--fix")
    assert (status, "proves no cure" in output, "To copy the" in output) == (0, gone, not gone)


def test_a_fix_on_a_release_without_the_bug_claims_no_cure(command, launcher):
    bug = catalogue.find("static-graph-manual-unsynced")
    if not launcher.environment.lightning or bug.affects(launcher.environment):
        pytest.skip("needs Lightning 2.6")
    status, output, _ = command("run", bug.id, "--fix")
    assert (status, "proves no cure" in output, "To copy the" in output, "unfixed" in output) == (0, True, False, False)


def test_run_with_the_fix_matches(command):
    status, output, result = command("run", "static-graph-changed", "--fix")
    assert (status, result["verdict"], result["bug"], result["error"]) == (0, "match", None, None)
    assert result["max_error"] < 1e-5
    assert "All as predicted" in output


def test_bagua_points_to_its_original_stack(command):
    status, output, result = command("run", "bagua-manual-optimization")
    assert (status, result["verdict"], result["bug"]) == (0, "unsupported", None)
    assert "nothing was proved" in output
    assert "ddp-repro run bagua-manual-optimization --original" in output


def test_a_crash_without_the_bugs_signature_is_a_surprise(command, recatalogued):
    recatalogued("static-graph-changed", signatures=("some other error",))
    status, output, result = command("run", "static-graph-changed")
    assert (status, result["verdict"], result["as_expected"]) == (1, "crash", False)
    assert result["bug"] != "static-graph-changed"
    assert "expected crash (static-graph-changed), got crash" in " ".join(output.split())


def test_a_crash_on_a_release_that_should_be_sound_is_a_surprise(command, recatalogued):
    recatalogued("static-graph-changed", affected=(catalogue.entry.Affected("torch", "<1"),))
    status, output, result = command("run", "static-graph-changed")
    assert (status, result["bug"]) == (1, "static-graph-changed")
    assert "expected match, got crash" in output


def test_a_fix_that_leaves_the_misleading_warning_is_a_surprise(launcher):
    script = reproductions.script("multi-optimizer-unused-parameters")
    # The other fix turns the same flag on, so the gradients are right.
    trial = reproduce.VariantExperiment(launcher, script, script.variants[0], ("unused-parameters",), 120).outcome()
    assert (trial.attempt.verdict, trial.surprise) == (Verdict.MATCH, "the misleading warning is still printed")


@pytest.mark.parametrize(
    ("bug_id", "name", "environment", "verdict"),
    [
        (STASHING, "report", Environment("1.4.0"), "match"),
        (STASHING, "swap-data", Environment("1.4.0"), "mismatch"),
        ("static-graph-accumulation", "batch-size-3", Environment("2.0.1+cu117"), "match"),
        ("static-graph-accumulation", "batch-size-3", Environment("2.1.0a0+git1"), "crash"),
        ("static-graph-manual-unsynced", "report", Environment("2.6.0", None, "2.5.6"), "mismatch"),
        ("static-graph-manual-unsynced", "report", Environment("2.6.0", "2.6.0", "2.5.6"), "match"),
        ("bagua-manual-optimization", "report", Environment("1.11.0", None, "1.8.0.post1"), "crash"),
        ("bagua-manual-optimization", "report", Environment("1.11.0", None, "1.8.1"), "match"),
    ],
)
def test_the_prediction_follows_the_release(bug_id, name, environment, verdict):
    (variant,) = (variant for variant in reproductions.script(bug_id).variants if variant.name == name)
    assert reproduce.predict(variant, environment, fixed=False).verdict == verdict


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("run", "static-graph-acumulation"), "Did you mean 'static-graph-accumulation'?"),
        (("bugs", "weight-stashing"), f"Did you mean '{STASHING}'?"),
        (("bugs", ""), "unknown bug ''"),
        (("bugs", "--patch"), "--patch needs a BUG"),
        (("run", "static-graph-changed", "--original"), "has no original stack"),
    ],
)
def test_bad_input_exits_2(command, arguments, said):
    status, output, result = command(*arguments)
    assert (status, result) == (2, None)
    assert said in output


def test_a_bug_with_neither_script_nor_fix_says_so(command, recatalogued):
    recatalogued(STASHING, id="only-advice", fix=None)
    for arguments, said in (
        (("run", "only-advice", "--original"), "only-advice has no reproduction"),
        (("bugs", "only-advice", "--patch"), "only-advice has no patch"),
    ):
        status, output, _ = command(*arguments)
        assert (status, said in output) == (2, True)


def test_a_stack_that_cannot_be_built_exits_3_and_leaves_nothing(command, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "wheels").mkdir()
    settings = {"PIP_CONFIG_FILE": os.devnull, "UV_NO_CONFIG": "1", "UV_NO_INDEX": "1", "UV_OFFLINE": "1"}
    for name, value in {
        **settings,
        "UV_FIND_LINKS": tmp_path / "wheels",
        "DDP_REPRO_CACHE": tmp_path / "cache",
    }.items():
        monkeypatch.setenv(name, str(value))
    status, output, result = command("run", STASHING, "--original")
    assert (status, result) == (3, None)
    assert "torch" in output.partition(f"cannot build the original stack of {STASHING}: ")[2]
    assert list((tmp_path / "cache").glob("environments/*")) == []


def test_bugs_lists_the_catalogue_without_importing_torch():
    code = (
        "import sys; from repro import cli; cli.main(['bugs']); import repro.cli.run; sys.exit('torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {bug.id for bug in catalogue.bugs()} <= set(output.split())
    assert max(map(len, output.splitlines())) <= 80


def test_bugs_shows_one_in_full(command):
    bug = catalogue.find(STASHING)
    status, output, result = command("bugs", STASHING)
    assert (status, [entry["id"] for entry in result["bugs"]]) == (0, [STASHING])
    for text in (bug.cause, bug.trigger, "torch>=1.5", *bug.links, bug.fix.cost, bug.original.note):
        assert text in output


@pytest.mark.parametrize("bug_id", reproductions.available())
def test_a_script_is_python_3_8_and_imports_nothing_from_the_harness(bug_id):
    nodes = list(ast.walk(ast.parse(reproductions.script(bug_id).path.read_text(), feature_version=(3, 8))))
    modules = ["." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert [module for module in modules if module.partition(".")[0] in ("", "repro")] == []
