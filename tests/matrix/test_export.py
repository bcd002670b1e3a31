"""An exported script, run by a plain Python that cannot import ddp-repro, ends as its cell does."""

import ast
import os
import subprocess
import sys

import pytest

from repro.core.cell import WORKLOADS, Cell, Framework
from repro.core.errors import BadInput
from repro.core.outcome import Verdict
from repro.matrix.export.script import script
from repro.matrix.suites import load_suite

STATIC = {"static_graph": True, "accumulate_grad_batches": 2}
SKIPPING = {
    "workload": "branch_by_micro_batch",
    "accumulate_grad_batches": 2,
    "find_unused_parameters": True,
    "buckets": "many",
    "skip_all_reduce_unused_params": True,
}
UNREDUCED = {"workload": "branch_by_micro_batch", "accumulate_grad_batches": 2, "compile": "python_reducer"}
ZERO_JOIN = {"framework": "torch", "uneven_inputs": "join", "optimizer": "zero"}


def case(verdict, long=False, **settings):
    cell = Cell(**settings)
    return pytest.param(cell, verdict, id=cell.id, marks=[pytest.mark.suites] if long else [])


def cases():
    for framework in Framework:
        yield case(
            "match", framework=framework, accumulate_grad_batches=2, long=framework not in ("torch", "hf_trainer")
        )
        yield case("crash", framework=framework, **STATIC, long=framework != "torch")
    yield case("mismatch", **ZERO_JOIN)
    yield case("hang", **ZERO_JOIN, accumulate_grad_batches=2, long=True)
    yield case("mismatch", framework="lightning", **SKIPPING, long=True)
    yield case("mismatch", framework="fabric", **SKIPPING, long=True)
    yield case("mismatch", framework="accelerate", **UNREDUCED, long=True)
    yield case("mismatch", framework="torch", strategy="fsdp2", workload="branch_by_rank", long=True)
    left_gathered = {"strategy": "fsdp2", "workload": "shared_block", "checkpointing": "reentrant"}
    yield case("mismatch", framework="torch", **left_gathered, long=True)
    yield case("match", framework="torch", strategy="hsdp", world_size=4, accumulate_grad_batches=2, long=True)
    yield case("match", framework="torch", strategy="fsdp2", precision="bf16-mixed", workload="tied", long=True)
    yield case("match", framework="torch", uneven_inputs="join_active", precision="16-mixed", long=True)
    yield case("mismatch", framework="hf_trainer", workload="bert", accumulate_grad_batches=2, long=True)
    yield case("match", framework="hf_trainer", gradient_as_bucket_view=True, precision="bf16-mixed", long=True)
    yield case(
        "match", framework="fabric", optimizer="zero", comm_hook="fp16_compress", precision="16-mixed", long=True
    )
    every_workload = {"optimization": "manual_no_sync", "accumulate_grad_batches": 2, "find_unused_parameters": True}
    for workload in WORKLOADS:
        for framework in ("torch", "lightning"):
            settings = {"workload": workload, "framework": framework, "checkpointing": "non_reentrant"}
            yield case("match", **settings, **every_workload, long=True)


@pytest.mark.parametrize(("cell", "verdict"), list(cases()))
def test_a_script_ends_as_its_cell_does(prover, tmp_path, cell, verdict):
    attempt = prover.attempt(cell)
    assert attempt.verdict == verdict, attempt.reason
    (tmp_path / "repro.py").write_text("raise SystemExit('the script imported ddp-repro')")
    sooner = script(cell).replace("dump_traceback_later(30,", "dump_traceback_later(5,")
    (tmp_path / "cell.py").write_text(sooner if verdict == "hang" else script(cell))
    environ = {**os.environ, "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "cell.py"], cwd=tmp_path, env=environ, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert (done.returncode == 0) == (attempt.verdict is Verdict.MATCH), output
    signs = {"match": "rank 0: match", "mismatch": ": mismatch, relative error", "hang": "Timeout (0:00:05)"}
    assert (signs.get(verdict) or "expect_autograd_hooks_") in output


@pytest.mark.parametrize("suite", ["core", "workloads", "frameworks", "join", "sharded", "compiled", "options"])
def test_every_cell_is_written_as_short_python_or_refused(suite):
    written = 0
    for cell in load_suite(name=suite).cells():
        try:
            text = script(cell)
        except BadInput:
            continue
        ast.parse(text)
        written += 1
        assert len(list(filter(None, text.splitlines()))) <= 80, cell.id
    assert written > 20


def test_a_script_has_only_the_features_of_its_cell(cli):
    plain, static = cli("export", "--only", "framework=torch")[1], cli("export", "--only", "static_graph=on")[1]
    words = ("static_graph", "lightning", "no_sync", "checkpoint", "autocast", "Join", "ACCUMULATE", "repro")
    assert [word for word in words if word in plain] == []
    assert [word for word in words if word in static] == ["static_graph", "lightning"]


@pytest.mark.parametrize(
    ("only", "message"),
    [
        (["uneven_inputs=join"], "Add framework=torch"),
        (["framework=torch", "strategy=hsdp"], "needs world_size=4"),
        (["workload=gan_toggle"], "needs manual optimization"),
        (["workload=mine:factory"], "only a built-in workload"),
        (["precision=16,32"], "several values"),
        (["static_grpah=true"], "Did you mean 'static_graph'"),
    ],
)
def test_a_cell_that_cannot_be_written_is_refused_with_the_reason(cli, only, message):
    status, output, errors = cli("export", "--only", *only)
    assert (status, output, message in errors) == (2, "", True), errors
