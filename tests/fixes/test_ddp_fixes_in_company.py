"""A fix beside features that its reproduction lacks gives one device's gradients, or refuses by name."""

import runpy
from pathlib import Path

import pytest

from repro import fixes
from repro.core.cell import Cell
from repro.core.outcome import Verdict

SCENARIO = str(Path(__file__).parents[1] / "workloads" / "ddp_in_company.py")
ACCUMULATION, CHANGED = "static-graph-accumulation", "static-graph-changed"
UNUSED, MULTI, TWICE = "unused-parameters", "multi-optimizer-unused-parameters", "checkpoint-ready-twice"
UNEQUAL = ((1, 3), (2, 1), (1, 2), (3, 3))
HOOKS = ("summing", "fp16", "builtin", "power_sgd", "post_local_sgd")


def train(launcher, *bugs, **options):
    return launcher.run(lambda: runpy.run_path(SCENARIO)["run"](bugs, **options), backend="gloo", timeout=90)


def error_of(ranks):
    return ranks.failures[0].text if ranks.failures else ""


def label(value):
    return "-".join(f"{key}={item}" for key, item in value.items()) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    "options",
    [
        *({"hook": hook} for hook in HOOKS),
        *({"hook": hook, "applied": "wrapped"} for hook in ("summing", "builtin")),
        *({"wrapper": wrapper} for wrapper in ("subclass", "own_group", "copied", "compiled")),
        pytest.param({"model": "scripted"}, marks=pytest.mark.torchscript),
        *({"model": model} for model in ("checkpointed_twice", "sparse", "opaque")),
        *({"branch": branch} for branch in ("never", "on_rank_0")),
        {"wrapper": "own_group", "applied": "wrapped", "gradient_as_bucket_view": True},
        {"wrapper": "join", "windows": ((2, 2), (2, 2), (2, 0), (2, 0))},
        {"applied": "mid_run", "windows": ((1, 1), *UNEQUAL)},
        {"evaluates": True, "bucket_cap_mb": 1e-5},
        *({"pattern": pattern} for pattern in ("two_forwards", "penalty")),
        {"pattern": "penalty", "windows": ((1, 1),) * 3},
    ],
    ids=label,
)
def test_static_graph_accumulates_in_unequal_windows(launcher, options):
    assert error_of(train(launcher, ACCUMULATION, **{"static_graph": True, "windows": UNEQUAL, **options})) == ""


@pytest.mark.parametrize(
    "options",
    [
        *({"hook": hook} for hook in HOOKS),
        *({"wrapper": wrapper} for wrapper in ("subclass", "own_group", "copied", "compiled")),
        pytest.param({"model": "scripted"}, marks=pytest.mark.torchscript),
        *({"model": model} for model in ("opaque", "checkpointed", "checkpointed_twice")),
        *({"hook": hook, "applied": "wrapped", "wrapper": "own_group"} for hook in ("summing", "builtin")),
        {"hook": "summing", "pattern": "two_backwards", "gradient_as_bucket_view": True},
        *({"pattern": pattern} for pattern in ("two_forwards", "two_backwards", "inputs", "penalty")),
        *({"model": "sparse", "branch": branch} for branch in ("always", "never", "on_rank_0", "unsynced", "later")),
        {"wrapper": "join", "branch": "at_first", "windows": ((2, 2), (2, 0), (2, 0))},
        {"applied": "mid_run", "branch": "at_first", "windows": ((1, 1), *UNEQUAL)},
        {"branch": "unsynced", "gradient_as_bucket_view": True, "evaluates": True},
        {"skip_all_reduce_unused_params": True, "bucket_cap_mb": 1e-5},
    ],
    ids=label,
)
def test_the_search_for_unused_parameters_holds(launcher, options):
    assert error_of(train(launcher, MULTI, **{"branch": "on_rank_0", "windows": UNEQUAL, **options})) == ""


@pytest.mark.parametrize("bugs", [(UNUSED,), (CHANGED,), (CHANGED, UNUSED, MULTI, ACCUMULATION)], ids="+".join)
@pytest.mark.parametrize(
    "options", [{"hook": "power_sgd"}, {"model": "checkpointed", "pattern": "two_backwards"}], ids=label
)
def test_each_workaround_searches_alike(launcher, bugs, options):
    assert error_of(train(launcher, *bugs, static_graph=CHANGED in bugs, branch="later", **options)) == ""


@pytest.mark.parametrize(
    ("bug", "options", "advice"),
    [
        *(
            (ACCUMULATION, {"static_graph": True, "branch": branch}, "find_unused_parameters=True")
            for branch in ("unsynced", "unsynced_later", "at_first", "later")
        ),
        (ACCUMULATION, {"static_graph": True, "wrapper": "join", "windows": ((2, 0),)}, "one whole step"),
        (ACCUMULATION, {"static_graph": True, "pattern": "two_backwards"}, "Add the losses up"),
        (UNUSED, {"wrapper": "join", "pattern": "two_backwards"}, "Add the losses up"),
    ],
    ids=label,
)
def test_what_cannot_be_cured_is_refused_before_the_update(launcher, bug, options, advice):
    error = error_of(train(launcher, bug, **options))
    assert f"{bug}: " in error
    assert advice in error


def settings_after_asking_for_a_static_graph():
    import torch

    with fixes.applied(CHANGED):
        ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        ddp._set_static_graph()
        for reached in ddp.module.parameters():
            ddp(torch.ones(2)).sum().backward(inputs=[reached])
    return ddp.static_graph, ddp.find_unused_parameters, ddp.module.bias.grad.tolist()


def test_the_workaround_also_withdraws_a_static_graph_that_is_asked_for_later(spawn):
    assert spawn(settings_after_asking_for_a_static_graph, backend="gloo") == [(False, True, [1.0, 1.0])] * 2


def apply_too_late(bug, obstacle):
    import torch
    from torch.nn.parallel import DistributedDataParallel

    ddp = DistributedDataParallel(torch.nn.Linear(2, 2), static_graph=bug == CHANGED)
    if obstacle == "frozen":
        ddp.module.bias.requires_grad_(False)
    if obstacle == "mid_window":
        ddp(torch.ones(2)).sum().backward()
        with ddp.no_sync():
            ddp(torch.ones(2)).sum().backward()
    with pytest.raises(fixes.FixRefused) as refusal:
        fixes.apply(bug)
    assert (fixes.active(), ddp.find_unused_parameters) == ((), False)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("bug", "obstacle", "reason"),
    [
        (CHANGED, "frozen", "parameters frozen"),
        (UNUSED, "mid_window", "not synced yet"),
    ],
)
def test_a_wrapper_that_cannot_search_is_refused(spawn, bug, obstacle, reason):
    for error in spawn(apply_too_late, bug, obstacle, backend="gloo"):
        assert f"{bug}: " in error
        assert reason in error


def test_a_first_manual_backward_under_no_sync_names_the_other_fix(prover):
    cell = Cell(static_graph=True, accumulate_grad_batches=2, optimization="manual_no_sync")
    attempt = prover.attempt(cell, ["static-graph-manual-unsynced"])
    assert attempt.verdict is Verdict.CRASH
    assert "static-graph-manual-unsynced: the first manual backward is under no_sync" in attempt.failures[0].text
