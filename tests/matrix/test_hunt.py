import dataclasses
import functools
import itertools
import json
from collections import Counter

import pytest

from repro import catalogue
from repro.core.cell import AXES, WORKLOADS
from repro.core.graph import KINDS, is_a_graph, parse
from repro.core.outcome import Attempt, Environment, Prediction, Verdict
from repro.matrix import support
from repro.matrix.choices import parse_filters
from repro.matrix.hunt.draws import PLAINEST, Draws, features, ingredients
from repro.matrix.hunt.hunter import Hunter
from repro.matrix.hunt.shrinking import shrink
from repro.matrix.hunt.state import HuntState
from repro.report.hunt import commands

STACK = Environment("2.13.0", "2.6.6", None, "5.27.1", "1.16.0", torchdata="0.11.0")
BUILT_IN = [f"workload={name}" for name in WORKLOADS]


def can_run(cell):
    return Prediction(Verdict.UNSUPPORTED if support.stack_lacks(cell, STACK) else Verdict.MATCH)


def drawn(seed, count, *only):
    return list(itertools.islice(Draws(seed, parse_filters(only), can_run), count))


def all_but(*varying):
    """Filters that hold every other axis at its plainest."""
    named = {text.partition("=")[0] for text in varying}
    return [*varying, *(f"{name}={getattr(PLAINEST, name)}" for name in AXES if name not in named)]


def test_the_seed_decides_the_cells_and_none_comes_twice():
    assert drawn(1, 200) == drawn(1, 200) != drawn(2, 200)
    assert len(set(drawn(1, 200))) == 200


def test_a_few_hundred_cells_cover_every_pair_of_features_of_raw_ddp():
    cells = drawn(0, 500, "framework=torch", "strategy=ddp", "compile=none", "pipeline=none", "resume=none", *BUILT_IN)
    covered = {pair for cell in cells for pair in itertools.combinations(features(cell), 2)}
    singles = dict.fromkeys(sorted({one for cell in cells for one in features(cell)}, key=str))
    wanted = {frozenset(pair) for pair in itertools.combinations(singles, 2) if pair[0][0] != pair[1][0]}
    assert len(wanted) > 300
    assert wanted - set(map(frozenset, covered)) == set()


def test_a_hunt_with_no_filter_draws_every_value_and_every_kind_of_step():
    seen = {feature for cell in drawn(0, 1500) for feature in ingredients(cell)}
    wanted = {(name, value) for name, axis in AXES.items() for value in axis.values if value != getattr(PLAINEST, name)}
    assert (wanted | {("step", kind) for kind in KINDS}) - seen == {("workload", "graph")}


def test_the_values_of_a_filter_are_drawn_about_equally():
    counts = Counter(cell.pipeline for cell in drawn(0, 150, "pipeline=gpipe,1f1b,zbv"))
    assert (len(counts), min(counts.values()) > 35) == (3, True), counts


def test_a_small_space_is_drawn_whole_and_then_ends():
    assert len(drawn(0, 100, *all_but("static_graph=false,true", "precision=32,16,bf16"))) == 6


def test_shrinking_keeps_only_what_the_failure_needs():
    cell = PLAINEST.changed({"static_graph": True, "accumulate_grad_batches": 3, "world_size": 4, "workload": "bert"})
    smallest = shrink(cell, lambda cell: cell.accumulate_grad_batches > 1 and cell.world_size > 2)
    assert features(smallest) == [("accumulate_grad_batches", 2), ("world_size", 3)]


def test_a_model_is_shrunk_along_with_the_settings():
    def fails(cell):
        kinds = [step.kind for step in parse(cell.workload).steps] if is_a_graph(cell.workload) else []
        return cell.static_graph and "norm" in kinds and bool({"add", "iadd"} & set(kinds))

    model = "graph.embed.linear1.norm2.view3.iadd4_1.unused.tied5_2.loss3"
    smallest = shrink(PLAINEST.changed({"static_graph": True, "world_size": 3, "workload": model}), fails)
    assert features(smallest) == [("static_graph", True), ("workload", "graph.norm0.add1_0")]


def plant_a_fault_in_torch():
    """Gradients are 1% off where bucket views meet accumulation."""
    from torch.nn.parallel import DistributedDataParallel

    no_sync = DistributedDataParallel.no_sync

    def faulty(ddp):
        if ddp.gradient_as_bucket_view and not hasattr(ddp, "planted"):
            ddp.planted = next(ddp.parameters()).register_hook(lambda gradient: gradient * 1.01)
        return no_sync(ddp)

    DistributedDataParallel.no_sync = faulty


def hunt(prover, only):
    hunter = Hunter(prover, HuntState(prover.launcher.environment, 0, 10), parse_filters(only), lambda: None)
    hunter.hunt(2)
    return hunter.state


@pytest.mark.suites
def test_a_fault_planted_in_torch_is_shrunk_to_its_trigger(prover, monkeypatch):
    monkeypatch.setattr(prover, "attempt", functools.partial(prover.attempt, prepare=plant_a_fault_in_torch))
    crowd = ("accumulate_grad_batches=3", "precision=bf16", "workload=tied", "comm_hook=allreduce", "buckets=many")
    state = hunt(prover, all_but("gradient_as_bucket_view=false,true", "optimizer=local,zero", *crowd))
    (family,) = state.families
    assert (state.tried, family.cells, family.verdict, family.bug) == (4, 2, "mismatch", None)
    assert features(family.cell) == [("accumulate_grad_batches", 2), ("gradient_as_bucket_view", True)]


@pytest.mark.parametrize(("hidden", "bug"), [(False, "join-comm-hook"), (True, None)])
def test_a_family_is_explained_only_by_the_catalogue(prover, monkeypatch, hidden, bug):
    if hidden:
        known = [bug for bug in catalogue.bugs() if not bug.id.startswith("join-")]
        monkeypatch.setattr("repro.catalogue.prediction.bugs", lambda: known)
    (family,) = hunt(prover, all_but("uneven_inputs=join,join_active", "comm_hook=fp16_compress")).families
    assert (family.bug, features(family.cell)) == (bug, [("comm_hook", "allreduce"), ("uneven_inputs", "join_active")])


def test_a_fault_behind_a_known_bug_is_found_with_its_fix(prover, monkeypatch):
    monkeypatch.setattr(prover, "attempt", functools.partial(prover.attempt, prepare=plant_a_fault_behind_the_crash))
    known, behind = hunt(prover, all_but("static_graph=true", "accumulate_grad_batches=2")).families
    assert (known.bug, known.fixes) == ("static-graph-accumulation", ())
    assert (behind.bug, behind.verdict, behind.fixes) == (None, "mismatch", ("static-graph-accumulation",))
    assert commands(behind)[-1] == ["ddp-repro", "fix", "static-graph-accumulation", "--", "python", "cell.py"]


def plant_a_fault_behind_the_crash():
    """Gradients are 1% off where a static graph meets accumulation."""
    from torch.nn.parallel import DistributedDataParallel

    no_sync = DistributedDataParallel.no_sync

    def faulty(ddp):
        if ddp.static_graph and not hasattr(ddp, "planted"):
            ddp.planted = next(ddp.parameters()).register_hook(lambda gradient: gradient * 1.01)
        return no_sync(ddp)

    DistributedDataParallel.no_sync = faulty


@pytest.mark.suites
def test_with_its_entry_hidden_the_sparse_sum_is_found_among_drawn_models(prover, monkeypatch):
    known = [bug for bug in catalogue.bugs() if bug.id != "sparse-gradient-shared"]
    monkeypatch.setattr("repro.catalogue.prediction.bugs", lambda: known)
    only = parse_filters(all_but("workload=graph"))
    hunter = Hunter(prover, HuntState(prover.launcher.environment, 0, 10), only, lambda: None)
    while not hunter.state.unexplained and hunter.state.tried < 1000:
        hunter = Hunter(
            prover, dataclasses.replace(hunter.state, minutes=hunter.state.seconds / 60 + 0.2), only, lambda: None
        )
        hunter.hunt(2)
    graph = parse(hunter.state.unexplained[0].cell.workload)
    assert (graph.layers, {"sparse", "add"} <= {step.kind for step in graph.steps}) == (2, True), graph


def test_a_failure_that_does_not_come_again_is_no_family(prover, monkeypatch):
    verdicts = itertools.chain([Verdict.MISMATCH], itertools.repeat(Verdict.MATCH))
    monkeypatch.setattr(prover, "attempt", lambda cell, fixes: Attempt(next(verdicts)))
    state = hunt(prover, all_but("static_graph=true"))
    assert (state.families, [family.repeated for family in state.flaky]) == ((), [0])


@pytest.mark.launches
def test_the_command_writes_its_families_and_resumes(cli, tmp_path):
    only, path = all_but("static_graph=true", "accumulate_grad_batches=1,2,3"), tmp_path / "hunt.json"
    assert cli("hunt", "--minutes", "0.0001", "--backend", "gloo", "--json", path, "--only", *only)[0] == 0
    assert json.loads(path.read_text())["tried"] == 1
    status, output, _ = cli("hunt", "--resume", path, "--minutes=5", "--timeout=99", "--html", tmp_path / "hunt.html")
    assert output.startswith("Hunt with seed 0 (--backend gloo --timeout 99 --only ")
    found = json.loads(path.read_text())
    (family,) = found["families"]
    assert (status, found["kind"], found["tried"]) == (0, "hunt", 3)
    assert (family["bug"], family["verdict"], family["cells"]) == ("static-graph-accumulation", "crash", 2)
    assert family["cell"]["accumulate_grad_batches"] == 2
    assert "static_graph + accumulate_grad_batches=2" in output
    assert "static_graph + accumulate_grad_batches=2" in (tmp_path / "hunt.html").read_text()
