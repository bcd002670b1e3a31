"""Faults planted in real ranks. A proof that lets one of them through is no proof."""

import dataclasses
import functools

import pytest

from repro import catalogue
from repro.cell import Cell, Framework
from repro.outcome import Comparison, Verdict
from repro.parity import first_difference


def patch(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def after_wrapping(change):
    from torch.nn.parallel import DistributedDataParallel

    patch(DistributedDataParallel, "__init__", lambda build, ddp, *a, **k: (build(ddp, *a, **k), change(ddp))[0])


def skip_the_sync(from_forward=0):
    import itertools

    from torch.nn.parallel import DistributedDataParallel

    calls = itertools.count()

    def forward(original, ddp, *args, **kwargs):
        if next(calls) >= from_forward:
            ddp.require_backward_grad_sync = False
        return original(ddp, *args, **kwargs)

    patch(DistributedDataParallel, "forward", forward)


def forget_to_divide():
    import torch

    patch(torch.Tensor, "backward", lambda backward, loss, *args, **kwargs: backward(loss * 2, *args, **kwargs))


def sum_in_place_of_mean():
    import torch.distributed as dist

    def total(state, bucket):
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    after_wrapping(lambda ddp: ddp.register_comm_hook(None, total))


def one_gradient_off(factor):
    after_wrapping(lambda ddp: list(ddp.parameters())[-1].register_hook(lambda gradient: gradient * factor))


def zeros_for_missing_gradients():
    import torch

    def fill_then_step(step, optimizer, *args, **kwargs):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        return step(optimizer, *args, **kwargs)

    # Outside the recorder's own wrapper, which is put on when the optimizer is built.
    patch(
        torch.optim.SGD,
        "__init__",
        lambda build, *a, **k: (build(*a, **k), patch(type(a[0]), "step", fill_then_step))[0],
    )


def wrong_learning_rate():
    import torch

    patch(torch.optim.SGD, "__init__", lambda build, sgd, parameters, lr, **k: build(sgd, parameters, lr * 1.01, **k))


def change_weights_between_steps():
    import torch

    def clear(original, optimizer, *args, **kwargs):
        optimizer.param_groups[0]["params"][0].data.mul_(0.99)
        original(optimizer, *args, **kwargs)

    patch(torch.optim.Optimizer, "zero_grad", clear)


def put_off_the_sink():
    """The obvious patch for static-graph-accumulation: no first all-reduce until a synced backward."""
    from torch.nn.parallel import distributed

    def sink(apply, ddp, *outputs):
        return apply(ddp, *outputs) if ddp().require_backward_grad_sync else outputs

    patch(distributed._DDPSink, "apply", sink)


ACCUMULATING = Cell(accumulate_grad_batches=2)
FAULTS = {
    "skipped_sync": (ACCUMULATING, skip_the_sync, Comparison.RANK_GRADIENTS, 1),
    "sync_skipped_only_in_the_last_step": (Cell(), functools.partial(skip_the_sync, 3), Comparison.RANK_GRADIENTS, 4),
    "missing_division": (ACCUMULATING, forget_to_divide, Comparison.REPLAY, 1),
    "sum_in_place_of_mean": (Cell(), sum_in_place_of_mean, Comparison.REPLAY, 1),
    "one_percent_off_in_bf16": (
        Cell(precision="bf16-mixed"),
        functools.partial(one_gradient_off, 1.01),
        Comparison.REPLAY,
        1,
    ),
    "nan": (Cell(), functools.partial(one_gradient_off, float("nan")), Comparison.RANK_GRADIENTS, 1),
    "zero_for_missing": (
        Cell(workload="unused_branch", find_unused_parameters=True, framework="torch"),
        zeros_for_missing_gradients,
        Comparison.REPLAY,
        1,
    ),
    "wrong_update": (Cell(), wrong_learning_rate, Comparison.UPDATE, 1),
    "weights_changed_between_steps": (Cell(framework="torch"), change_weights_between_steps, Comparison.UPDATE, 2),
    "obvious_static_graph_patch": (
        Cell(static_graph=True, accumulate_grad_batches=2),
        put_off_the_sink,
        Comparison.RANK_GRADIENTS,
        2,
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_a_mismatch(prover, name):
    cell, plant, comparison, step = FAULTS[name]
    attempt = prover.attempt(cell, prepare=plant)
    assert attempt.verdict is Verdict.MISMATCH, attempt.reason
    difference = first_difference(attempt.measures)
    assert (difference.comparison, difference.step) == (comparison, step)


@pytest.mark.parametrize("framework", Framework)
def test_a_skipped_sync_is_caught_in_every_framework(prover, framework):
    assert prover.attempt(Cell(framework=framework), prepare=skip_the_sync).verdict is Verdict.MISMATCH


def test_the_large_batch_catches_a_wrong_scale_by_itself(prover):
    attempt = prover.attempt(dataclasses.replace(ACCUMULATING, precision="bf16-mixed"), prepare=forget_to_divide)
    assert [m.holds for m in attempt.measures if m.comparison is Comparison.LARGE_BATCH] == [False] * 4


@pytest.mark.parametrize(("world_size", "verdict"), [(1, "match"), *((n, "mismatch") for n in (2, 3, 4, 8))])
def test_each_world_size_matches_and_shows_a_sum_in_place_of_the_mean(prover, world_size, verdict):
    cell = Cell(world_size=world_size, static_graph=True, accumulate_grad_batches=2)
    outcome = prover.prove(cell)
    assert (outcome.bug, outcome.final.verdict) == ("static-graph-accumulation", Verdict.MATCH)
    assert prover.attempt(Cell(world_size=world_size), prepare=sum_in_place_of_mean).verdict == verdict


def never_step():
    from lightning.pytorch.core.optimizer import LightningOptimizer

    LightningOptimizer.step = lambda optimizer: None


def ignore_checkpointing():
    from repro.training import builtin_workloads

    builtin_workloads.checkpoint = lambda block, hidden, **options: block(hidden)


def ignore_no_sync():
    import contextlib

    from torch.nn.parallel import DistributedDataParallel

    DistributedDataParallel.no_sync = lambda ddp: contextlib.nullcontext()


def ignore_option(name):
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    dist._DEFAULT_FIRST_BUCKET_BYTES = 2**20

    def build(original, *args, **kwargs):
        del kwargs[name]
        original(*args, **kwargs)

    patch(DistributedDataParallel, "__init__", build)


@pytest.mark.parametrize(
    ("cell", "plant", "reason"),
    [
        (Cell(optimization="manual"), never_step, "no optimizer step was taken"),
        (Cell(workload="own_models:flat"), None, "all gradients are zero"),
        (Cell(workload="own_models:overflowing", precision="16-mixed"), None, "the gradient scaler skipped every step"),
        (Cell(checkpointing="reentrant"), ignore_checkpointing, "checkpointing was none, not reentrant"),
        (ACCUMULATING, ignore_no_sync, "backward 1 of the last step was synced"),
        (Cell(static_graph=True), functools.partial(ignore_option, "static_graph"), "static_graph was False"),
        (Cell(buckets="many"), functools.partial(ignore_option, "bucket_cap_mb"), "DDP used 1 bucket(s), not many"),
    ],
    ids=["no_step", "zero_gradients", "all_skipped", "no_recompute", "no_saving", "flag_dropped", "one_bucket"],
)
def test_a_run_that_proves_nothing_is_inconclusive(prover, cell, plant, reason):
    attempt = prover.attempt(cell, prepare=plant)
    assert attempt.verdict is Verdict.INCONCLUSIVE
    assert reason in attempt.reason


@pytest.mark.parametrize(
    ("precision", "dtype", "scale"),
    [("32-true", "float32", 1), ("bf16-mixed", "bfloat16", 1), ("16-mixed", "float16", 1024)],
)
def test_each_precision_really_runs(prover, precision, dtype, scale):
    evidence = prover.attempt(Cell(precision=precision)).evidence
    assert (evidence["dtypes"], evidence["loss_scale"]) == ([dtype], scale)


def prove_with(prover, monkeypatch, cell, plant):
    attempt = prover.attempt
    monkeypatch.setattr(prover, "attempt", lambda cell, fixes=(): attempt(cell, fixes, prepare=plant))
    return prover.prove(cell)


def test_a_known_failure_that_stops_failing_is_reported(prover, monkeypatch):
    def as_if_fixed_upstream():
        from repro import fixes

        fixes.apply("static-graph-accumulation")

    outcome = prove_with(prover, monkeypatch, Cell(static_graph=True, accumulate_grad_batches=2), as_if_fixed_upstream)
    assert (outcome.attempt.verdict, outcome.as_expected) == (Verdict.MATCH, False)
    assert "upstream may have fixed it" in outcome.surprise


def test_a_crash_with_another_signature_is_not_the_predicted_one(prover, monkeypatch):
    outcome = prove_with(prover, monkeypatch, Cell(static_graph=True, accumulate_grad_batches=2), lambda: 1 / 0)
    assert (outcome.attempt.verdict, outcome.bug, outcome.as_expected) == (Verdict.CRASH, None, False)


def test_a_fix_that_does_not_cure_is_not_as_expected(prover, monkeypatch):
    cell = Cell(checkpointing="reentrant", find_unused_parameters=True)
    outcome = prove_with(prover, monkeypatch, cell, forget_to_divide)
    assert (outcome.bug, outcome.final.verdict, outcome.as_expected) == ("checkpoint-ready-twice", "mismatch", False)


@pytest.mark.parametrize(
    ("workload", "bug"), [("unused_branch", "unused-parameters"), ("gan_toggle", "multi-optimizer-unused-parameters")]
)
def test_the_trigger_tells_apart_two_bugs_with_one_signature(prover, workload, bug):
    outcome = prover.prove(Cell(workload=workload, optimization="manual"))
    signed = {bug.id for bug in catalogue.signed_by(outcome.attempt.failures[0].text)}
    assert signed >= {"unused-parameters", "multi-optimizer-unused-parameters"}
    assert outcome.bug == bug
