"""An exported script, run by a plain Python that cannot import ddp-repro, ends as its cell does."""

import ast
import dataclasses
import os
import re
import subprocess
import sys

import pytest

from repro import catalogue
from repro.core.axes import Choice, StringEnum, spell
from repro.core.cell import AXES, WORKLOADS, Cell, Framework
from repro.core.errors import BadInput
from repro.core.outcome import Verdict
from repro.matrix.choices import one_cell
from repro.matrix.export.script import script
from repro.matrix.suites import load_suite
from repro.matrix.training.drivers import torch as torch_driver
from repro.matrix.training.graph_source import graph_of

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
    yield case("match", framework="torch", pipeline="zbv", workload="graph.linear0.sparse.mul1_2.loss1", long=True)
    yield case("match", framework="torch", pipeline="1f1b", world_size=4, comm_hook="allreduce", long=True)
    sharded = {"world_size": 4, "strategy": "fsdp2", "precision": "bf16-mixed", "checkpointing": "non_reentrant"}
    yield case("match", framework="torch", pipeline="gpipe", workload="tied", **sharded, long=True)
    yield case("match", framework="lightning", workload="graph.frozen0.linear1.imul2.out1.tied3_2", long=True)
    for framework in Framework:
        yield case("match", framework=framework, resume="last_batch", accumulate_grad_batches=2, long=True)
    yield case("match", framework="torch", resume="mid_epoch", saving="dcp", strategy="fsdp2", shuffle=True, long=True)
    yield case("match", framework="torch", resume="epoch_end", optimizer="zero", precision="16-mixed", long=True)
    yield case("match", framework="accelerate", resume="last_batch", loader="stateful", workers=1, long=True)
    yield case("match", framework="hf_trainer", resume="epoch_end", loader="iterable", long=True)
    yield case("mismatch", framework="hf_trainer", resume="mid_epoch", loader="iterable", long=True)
    every_workload = {"optimization": "manual_no_sync", "accumulate_grad_batches": 2, "find_unused_parameters": True}
    for workload in WORKLOADS:
        for framework in ("torch", "lightning"):
            settings = {"workload": workload, "framework": framework, "checkpointing": "non_reentrant"}
            yield case("match", **settings, **every_workload, long=True)


def run_script(cell, verdict, folder):
    """Its output, once it has ended in this way."""
    (folder / "repro.py").write_text("raise SystemExit('the script imported ddp-repro')")
    sooner = script(cell).replace("dump_traceback_later(30,", "dump_traceback_later(5,")
    (folder / "cell.py").write_text(sooner if verdict == "hang" else script(cell))
    environ = {**os.environ, "TMPDIR": str(folder)}
    done = subprocess.run([sys.executable, "cell.py"], cwd=folder, env=environ, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert (done.returncode == 0) == (verdict == "match"), output
    signs = {"match": "rank 0: match", "mismatch": ": mismatch, relative error", "hang": "Timeout (0:00:05)"}
    assert signs.get(verdict, "Traceback") in output
    return output


@pytest.mark.parametrize(("cell", "verdict"), list(cases()))
def test_a_script_ends_as_its_cell_does(prover, tmp_path, cell, verdict):
    attempt = prover.attempt(cell)
    assert attempt.verdict == verdict, attempt.reason
    output = run_script(cell, verdict, tmp_path)
    assert ("expect_autograd_hooks_" in output) == (verdict == "crash")


def examples():
    for bug in catalogue.bugs():
        cell = one_cell(bug.example_filters)
        if bug.example and (cell.is_a_pipeline or cell.resumes or graph_of(cell)):
            yield pytest.param(
                bug, cell, id=bug.id, marks=[] if bug.id == "sparse-gradient-shared" else pytest.mark.suites
            )


@pytest.mark.parametrize(("bug", "cell"), list(examples()))
def test_the_script_of_a_pipeline_a_resume_or_a_graph_shows_its_bug(prover, tmp_path, bug, cell):
    outcome = prover.prove(cell)
    assert (outcome.bug, outcome.surprise) == (bug.id, "")
    output = run_script(cell, outcome.attempt.verdict, tmp_path)
    if outcome.attempt.verdict is Verdict.CRASH:
        assert any(re.search(pattern, output) for pattern in (*bug.signatures, *bug.also_raises)), output
    else:
        assert ("resumed: mismatch" in output) == outcome.attempt.reason.startswith("after the resume")


def body(cell):
    """Without the docstring, which has the id. ``None`` if the cell cannot run anywhere."""
    try:
        return script(cell).split('"""')[2]
    except BadInput as error:
        if "cannot run" not in str(error):
            raise
        return None


STARTS = [
    *({"framework": framework} for framework in Framework),
    *({"framework": framework, "resume": "mid_epoch"} for framework in Framework),
    {"framework": "torch", "strategy": "fsdp2", "world_size": 4},
    {"framework": "torch", "workload": "graph.linear0.tied1_1"},
    {"framework": "torch", "pipeline": "zbv", "world_size": 4},
    {"framework": "torch", "pipeline": "gpipe", "world_size": 4, "strategy": "fsdp2"},
]


def test_every_value_of_every_axis_changes_the_script_or_is_refused():
    written = set()
    for start in STARTS:
        for name, axis in AXES.items():
            bodies = {value: body(Cell(**start).changed({name: value})) for value in axis.values}
            bodies = {value: text for value, text in bodies.items() if text}
            assert len(set(bodies.values())) == len(bodies), (start, name)
            written.update(f"{name}={spell(value)}" for value, text in bodies.items() if ast.parse(text))
    every = {f"{name}={spell(value)}" for name, axis in AXES.items() for value in axis.values}
    assert every - written == {
        "workload=graph",
        *(f"workload={name}" for name in ("gan_detach", "gan_toggle", "two_losses")),
    }


def test_an_axis_that_a_driver_knows_and_export_does_not_is_refused(monkeypatch):
    class Colour(StringEnum):
        RED = "red"
        BLUE = "blue"

    monkeypatch.setitem(AXES, "colour", Choice(Colour.RED, lambda cell, observed: ""))
    monkeypatch.setattr(torch_driver, "EXPRESSES", (*torch_driver.EXPRESSES, "colour"))
    wider = dataclasses.make_dataclass("Wider", [("colour", Colour, Colour.RED)], bases=(Cell,), frozen=True)
    assert "def train" in script(wider(framework="torch"))
    with pytest.raises(BadInput, match="export cannot write colour=blue"):
        script(wider(framework="torch", colour="blue"))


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
        (["workload=graph"], "Spell one out"),
        (["framework=torch", "comm_hook=power_sgd"], "needs resume"),
        (["framework=torch", "pipeline=gpipe", "strategy=fsdp2"], "from world_size=4"),
        (["pipeline=gpipe"], "needs framework=torch"),
        (["resume=epoch_end", "shuffle=true", "world_size=1"], "too few samples"),
        (["shuffle=true"], "resume is none"),
        (["precision=16,32"], "several values"),
        (["static_grpah=true"], "Did you mean 'static_graph'"),
    ],
)
def test_a_cell_that_cannot_be_written_is_refused_with_the_reason(cli, only, message):
    status, output, errors = cli("export", "--only", *only)
    assert (status, output, message in errors) == (2, "", True), errors
