"""Stashing, however a weight is reached and changed. Each function that takes no fixture runs in a rank."""

import itertools
import runpy
from pathlib import Path

import pytest

from repro import fixes

SCENARIO = str(Path(__file__).parents[1] / "workloads" / "stashing_in_company.py")
STASHING = "weight-stashing-inplace"
REACHES = ("call", "list", "dict", "tied", "detached", "data", "expanded", "buffer", "forward", "parametrized")
REACHES += ("frozen", "scripted", "optimized", "traced", "custom")
CHANGES = ("in_place", "fused", "foreach", "load_state_dict", "data_write", "data_swap")
BLOCKS = (None, "reentrant", "non_reentrant", "foreign", "nested")
CONTEXTS = ("autocast", "save_on_cpu", "thread", "older_thread")


def failing(*dimensions):
    run, failures = runpy.run_path(SCENARIO)["run"], {}
    for case in itertools.product(*dimensions):
        try:
            run(*case)
        except (AssertionError, RuntimeError) as error:
            failures[case] = str(error)[:200]
    return failures


@pytest.mark.parametrize(
    "dimensions",
    [
        pytest.param((REACHES, CHANGES, BLOCKS), id="every-reach-and-change"),
        pytest.param((("call", "list"), ["fused"], BLOCKS, CONTEXTS), id="contexts"),
        pytest.param((("call", "buffer"), CHANGES, [None], ("grad", "hessian", "per_sample")), id="torch-func"),
        pytest.param((["call"], ["fused"], ("reentrant", "foreign"), ["grad"]), id="torch-func-in-a-checkpoint"),
        pytest.param((["compiled"], ["fused"], BLOCKS[:4], (None, "older_thread")), id="compiled"),
        pytest.param(
            (["list"], ["fused"], BLOCKS, [None], itertools.permutations([STASHING, "checkpoint-ready-twice"])),
            id="beside-the-checkpoint-workaround",
        ),
    ],
)
def test_each_backward_sees_the_weights_of_its_forward(spawn, dimensions):
    assert spawn(failing, *map(list, dimensions), world_size=1) == [{}]


def second_derivatives():
    import torch

    with fixes.applied(STASHING):
        x = torch.tensor(2.0, requires_grad=True)
        (slope,) = torch.autograd.grad(x**3, x, create_graph=True)
        return torch.autograd.grad(slope, x)[0].item(), torch.func.grad(torch.func.grad(lambda x: x**3))(x).item()


def test_double_backward_and_torch_func_still_work(spawn):
    assert spawn(second_derivatives, world_size=1) == [(12.0, 12.0)]


def transform_in_a_checkpoint():
    with fixes.applied(STASHING):
        return failing(["call"], ["fused"], ["non_reentrant"], ["grad"]).popitem()[1]


def test_torch_func_is_refused_under_other_hooks(spawn):
    assert f"{STASHING}: torch.func cannot save" in spawn(transform_in_a_checkpoint, world_size=1)[0]


def step_inside_a_foreign_checkpoint():
    import torch

    recompute, layer = runpy.run_path(SCENARIO)["Recompute"], torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(layer.weight)

    def step(weight):
        weight.data.sub_(0.25)

    layer.weight.register_post_accumulate_grad_hook(step)
    with fixes.applied(STASHING):
        first, second = (recompute.apply(layer, torch.ones(1, requires_grad=True)) for _ in range(2))
        first.backward()
        with pytest.raises(RuntimeError, match=f"{STASHING}: .*step after the backward"):
            second.backward()
    return layer.weight.item()


def test_an_update_inside_a_foreign_checkpoint_is_kept_or_refused(spawn):
    assert spawn(step_inside_a_foreign_checkpoint, world_size=1) == [0.75]
