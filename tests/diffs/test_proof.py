"""Each diff, applied to a copy of the package, cures its bug's cells and its own test, and breaks no other cell."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from patched_copies import change_of, patched

from repro import diffs
from repro.catalogue.prediction import striking
from repro.core.cell import CommHook, Framework, Optimization
from repro.matrix.suites import load_suite

pytestmark = [pytest.mark.suites, pytest.mark.launches, pytest.mark.usefixtures("proven_stack")]

CELLS = Path(__file__).with_name("cells.yaml")
WITHOUT_CELLS = {"delayed-all-reduce-race"}  # no axis delays a parameter

# How each regression test fails without its diff: by the bug, and not by a slip of its own.
FAILURES = {
    "compile-small-bucket": "First bucket should be smaller",
    "delayed-all-reduce-race": "Scalars are not close",
    "fsdp2-mixed-dtype": "expects uniform gradient dtype",
    "fsdp2-never-gathered": "has no attribute '_unsharded_param'",
    "hsdp-skipped-unit": "Booleans mismatch",
    "join-accumulation": "Tensor-likes are not close",
    "join-static-graph-search": "gloo",
    "join-unused-zero-gradient": "Booleans mismatch",
    "pipeline-ddp-assert": "INTERNAL ASSERT FAILED",
    "pipeline-divides-again": "Tensor-likes are not close",
    "python-reducer-hook": "'tuple' object has no attribute 'buffer'",
    "python-reducer-unwaited-hook": "Scalars are not close",
    "static-graph-accumulation": "expect_autograd_hooks_",
    "zero-bubble-ddp-unsynced": "Tensor-likes are not close",
    "zero-bubble-loses-gradients": "Tensor-likes are not close",
}


def python(*arguments, cwd, stack=None):
    """``stack`` is a folder with a patched torch, which hides the installed one."""
    folders = filter(None, [stack, Path(diffs.__file__).parents[2]])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def gate(*selection, cwd, stack=None):
    """The exit status of ``matrix --expect match``, and its results."""
    file = cwd / "results.json"
    file.unlink(missing_ok=True)
    options = "--expect", "match", "--backend", "gloo", "--json", file
    done = python("-m", "repro", "matrix", *selection, *options, cwd=cwd, stack=stack)
    assert done.returncode in (0, 1), done.stdout
    return done.returncode, json.loads(file.read_text())["results"]


def failing(results):
    return {result["id"]: result["reason"] for result in results if result["verdict"] not in ("match", "unsupported")}


def is_cured(bug_id, cell):
    """False for the cells that docs/fixes.md says a diff leaves."""
    if bug_id == "static-graph-accumulation":
        return not (cell.framework is Framework.LIGHTNING and cell.optimization is Optimization.MANUAL_NO_SYNC)
    if bug_id == "join-accumulation":
        return cell.comm_hook is CommHook.NONE
    if bug_id == "join-unused-zero-gradient":
        return not cell.static_graph
    return True


@pytest.mark.parametrize("bug_id", diffs.available())
def test_the_regression_test_fails_without_the_diff_and_passes_with_it(tmp_path, bug_id):
    stack = patched([bug_id], tmp_path / "stack")
    test = stack / change_of(bug_id).regression.path
    before, after = python(test, cwd=tmp_path), python(test, cwd=tmp_path, stack=stack)
    assert (before.returncode, FAILURES[bug_id] in before.stdout) == (1, True), before.stdout
    assert (after.returncode, "\nOK\n" in after.stdout) == (0, True), after.stdout  # a skip would follow the OK


@pytest.mark.parametrize("bug_id", sorted(set(diffs.available()) - WITHOUT_CELLS))
def test_the_bugs_cells_fail_without_the_diff_and_match_with_it(tmp_path, bug_id):
    selection = "--matrix", CELLS, "--suite", bug_id
    status, results = gate(*selection, cwd=tmp_path)
    assert (status, {result["id"]: result["bug"] for result in results if result["bug"] != bug_id}) == (1, {})

    status, results = gate(*selection, cwd=tmp_path, stack=patched([bug_id], tmp_path / "stack"))
    assert failing(results) == {}
    assert (status, {result["verdict"] for result in results}) == (0, {"match"})


@pytest.mark.parametrize(
    ("bug_ids", "suite"),
    [
        pytest.param(["static-graph-accumulation"], "core", id="static_graph-core"),
        *(
            pytest.param(diffs.available(), suite, id=f"all-{suite}")
            for suite in ("core", "workloads", "frameworks", "join", "sharded", "compiled", "options", "pipelines")
        ),
    ],
)
def test_only_the_cells_of_other_bugs_still_fail(prover, tmp_path, bug_ids, suite):
    """The catalogue says which cells fail on the installed stack, and test_matrix.py holds it to that."""
    stack = patched(bug_ids, tmp_path / "stack")
    still_failing = failing(gate("--suite", suite, cwd=tmp_path, stack=stack)[1])
    for cell in load_suite(name=suite).cells():
        if cell.id in still_failing:
            bugs = striking(cell, prover.traits(cell), prover.launcher.environment)
            if not all(bug.id in bug_ids and is_cured(bug.id, cell) for bug in bugs):
                del still_failing[cell.id]
    assert still_failing == {}
