"""Faults planted in real ranks. A proof that lets one of them through is no proof."""

import dataclasses
import functools
from pathlib import Path

import pytest

from repro import catalogue
from repro.core import parity
from repro.core.cell import Cell, Framework
from repro.core.errors import CannotRun
from repro.core.outcome import Comparison, Verdict
from repro.core.parity import first_difference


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

    def build(original, optimizer, *args):
        original(optimizer, *args)
        optimizer.register_step_pre_hook(
            lambda *_: optimizer.param_groups[0].update(lr=optimizer.defaults["lr"] * 1.01)
        )

    patch(torch.optim.Optimizer, "__init__", build)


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


def one_element_off():
    """In the largest weight, where no sample is likely to be."""

    def nudge(gradient):
        gradient = gradient.clone()
        gradient[1234, 567] += 1e-3 * gradient.norm()
        return gradient

    after_wrapping(lambda ddp: max(ddp.parameters(), key=lambda p: p.numel()).register_hook(nudge))


LARGE_MODEL_FAULTS = {**FAULTS, "one_element": (Cell(), one_element_off, Comparison.REPLAY, 1)}
del LARGE_MODEL_FAULTS["zero_for_missing"]  # it has no unused layer
# Most of the changed weights are not in the sample, so the replay starts elsewhere, and its first gradients differ.
LARGE_MODEL_FAULTS["weights_changed_between_steps"] = (
    *FAULTS["weights_changed_between_steps"][:2],
    Comparison.REPLAY,
    1,
)
IN_CI = ("one_element", "wrong_update")


@pytest.mark.parametrize(
    "name", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.suites) for name in LARGE_MODEL_FAULTS]
)
def test_a_model_that_is_recorded_in_brief_shows_the_same_faults(prover, name):
    cell, plant, comparison, step = LARGE_MODEL_FAULTS[name]
    attempt = prover.attempt(cell.changed({"workload": "own_models:large"}), prepare=plant)
    assert attempt.verdict is Verdict.MISMATCH, attempt.reason
    difference = first_difference(attempt.measures)
    assert (difference.comparison, difference.step) == (comparison, step)


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp2", marks=pytest.mark.suites)])
def test_a_model_that_is_recorded_in_brief_matches_in_little_scratch(prover, monkeypatch, strategy):
    sizes, judge = [], parity.judge

    def measure_then_judge(ranks, *rest):
        folder = Path(ranks[0].steps[0].before["0.bias"].path).parent
        sizes.append(sum(path.stat().st_size for path in folder.iterdir()))
        return judge(ranks, *rest)

    monkeypatch.setattr(parity, "judge", measure_then_judge)
    cell = Cell(accumulate_grad_batches=2, workload="own_models:large", framework="torch", strategy=strategy)
    attempt = prover.attempt(cell)
    assert (attempt.verdict, attempt.notes) == (Verdict.MATCH, ()), attempt.reason
    assert sizes[0] < 4 * 2000 * 2000  # less than one copy of the model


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
    from repro.matrix.training import builtin_workloads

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


def ignore_the_scaler():
    from repro.matrix.training.drivers import torch as driver

    driver.gradient_scaler = lambda cell, device: None


def sync_in_pairs():
    """DDP spans two ranks, and a hook still gives it the mean over all four."""
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    pair, _ = dist.new_subgroups(2)

    def mean_over_all(state, bucket):
        share = bucket.buffer().div_(dist.get_world_size())
        return dist.all_reduce(share, async_op=True).get_future().then(lambda done: done.value()[0])

    patch(DistributedDataParallel, "__init__", lambda build, *a, **k: build(*a, **k, process_group=pair))
    after_wrapping(lambda ddp: ddp.register_comm_hook(None, mean_over_all))


def train_without_the_framework():
    from repro.matrix.training import drivers

    raw = drivers.driver(Framework.TORCH)
    drivers.driver = lambda framework: raw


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
        (Cell(precision="bf16-mixed", workload="own_models:never_cast"), None, "ran in float32, not in bf16-mixed"),
        (Cell(framework="torch", precision="16-mixed"), ignore_the_scaler, "the loss scale was 1 under 16-mixed"),
        (Cell(framework="torch", world_size=4), sync_in_pairs, "world_size was 2, not 4"),
        (Cell(framework="fabric"), train_without_the_framework, "backward was called by torch, not by fabric"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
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


def test_a_known_failure_that_stops_failing_is_reported(prover):
    def as_if_fixed_upstream():
        from repro import fixes

        fixes.apply("static-graph-accumulation")

    outcome = prover.prove(Cell(static_graph=True, accumulate_grad_batches=2), as_if_fixed_upstream)
    assert (outcome.attempt.verdict, outcome.as_expected) == (Verdict.MATCH, False)
    assert "upstream may have fixed it" in outcome.surprise


def test_a_crash_with_another_signature_is_not_the_predicted_one(prover):
    outcome = prover.prove(Cell(static_graph=True, accumulate_grad_batches=2), lambda: 1 / 0)
    assert (outcome.attempt.verdict, outcome.bug, outcome.as_expected) == (Verdict.CRASH, None, False)


def test_a_rank_that_runs_out_of_space_gives_no_verdict(prover):
    with pytest.raises(CannotRun, match="no space left on a device, so there is no verdict"):
        prover.prove(Cell(), lambda: Path("/dev/full").write_text("a trace"))


def test_a_fix_that_does_not_cure_is_not_as_expected(prover):
    cell = Cell(checkpointing="reentrant", find_unused_parameters=True)
    outcome = prover.prove(cell, forget_to_divide)
    assert (outcome.bug, outcome.final.verdict, outcome.as_expected) == ("checkpoint-ready-twice", "mismatch", False)


@pytest.mark.parametrize(
    ("workload", "bug"), [("unused_branch", "unused-parameters"), ("gan_toggle", "multi-optimizer-unused-parameters")]
)
def test_the_trigger_tells_apart_two_bugs_with_one_signature(prover, workload, bug):
    outcome = prover.prove(Cell(workload=workload, optimization="manual"))
    signed = {bug.id for bug in catalogue.signed_by(outcome.attempt.failures[0].text)}
    assert signed >= {"unused-parameters", "multi-optimizer-unused-parameters"}
    assert outcome.bug == bug


def gradients_must_be_views():
    import torch

    def backward(original, *args, **kwargs):
        original(*args, **kwargs)
        assert all(parameter.grad._is_view() for parameter in wrappers[0].parameters())

    wrappers = []
    after_wrapping(wrappers.append)
    patch(torch.Tensor, "backward", backward)


@pytest.mark.parametrize("framework", Framework)
def test_a_switch_of_ddp_reaches_it_in_every_framework_or_the_cell_proves_nothing(prover, framework):
    cell = Cell(framework=framework, gradient_as_bucket_view=True)
    assert prover.attempt(cell, prepare=gradients_must_be_views).verdict is Verdict.MATCH
    dropped = prover.attempt(cell, prepare=functools.partial(ignore_option, "gradient_as_bucket_view"))
    assert (dropped.verdict, "gradient_as_bucket_view was False" in dropped.reason) == (Verdict.INCONCLUSIVE, True)
