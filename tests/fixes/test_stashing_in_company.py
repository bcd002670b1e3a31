"""Stashing, however a weight is reached and changed. Each function that takes no fixture runs in a rank."""

import itertools
import runpy
from pathlib import Path

import pytest

from repro import fixes

SCENARIO = str(Path(__file__).parents[1] / "workloads" / "stashing_in_company.py")
BLOCK_SCENARIO = str(Path(SCENARIO).with_name("stashing_blocks.py"))
STASHING = "weight-stashing-inplace"
REACHES = ("call", "list", "dict", "tied", "detached", "data", "expanded", "buffer", "forward", "parametrized")
REACHES += ("frozen", "custom", "closure", "enclosed_buffer")
SCRIPTED = ("scripted", "optimized", "traced")
CHANGES = ("in_place", "fused", "foreach", "load_state_dict", "data_write", "data_swap")
BLOCKS = (None, "reentrant", "non_reentrant", "foreign", "nested")
CONTEXTS = ("autocast", "save_on_cpu", "thread", "older_thread")


def failing(*dimensions, scenario=SCENARIO, function="run"):
    run, failures = runpy.run_path(scenario)[function], {}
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
        pytest.param((SCRIPTED, CHANGES, BLOCKS), id="torchscript", marks=pytest.mark.torchscript),
        pytest.param((("call", "list", "closure"), ["fused"], BLOCKS, CONTEXTS), id="contexts"),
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


def test_torch_func_gets_torchs_own_error_under_other_hooks(spawn):
    assert "support saved tensor hooks" in spawn(transform_in_a_checkpoint, world_size=1)[0]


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
        second.backward()
    return layer.weight.item()


def test_an_update_inside_a_foreign_checkpoint_is_kept(spawn):
    assert spawn(step_inside_a_foreign_checkpoint, world_size=1) == [0.5]


def functions_with_state():
    import torch

    scale, total = torch.zeros(()), torch.zeros(())

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * scale.copy_(x)

        @staticmethod
        def backward(context, gradient):
            return gradient * scale

    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x + total

        @staticmethod
        def backward(context, gradient):
            total.add_(gradient)
            return gradient

    inputs = [torch.tensor(value, requires_grad=True) for value in (2.0, 3.0)]
    with fixes.applied(STASHING):
        for output in list(map(Scaled.apply, inputs)):
            output.backward()
        gradients = [x.grad.item() for x in inputs]
        first, second = map(Counted.apply, inputs)
        first.backward()
        with pytest.raises(RuntimeError, match=f"{STASHING}: .*update would be lost"):
            second.backward()
    return gradients, total.item()


def test_a_backward_sees_what_its_forward_wrote_and_loses_no_write_of_its_own(spawn):
    assert spawn(functions_with_state, world_size=1) == [([2.0, 3.0], 1.0)]


def function_of_a_large_graph():
    import torch

    nodes = 1_000_000  # as a dense matrix, 4 TB
    edges, marks = torch.sparse_coo_tensor([[0], [1]], [2.0], (nodes, nodes)), torch.tensor([torch.nan])

    class Spread(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return edges @ x + marks.nan_to_num()

        @staticmethod
        def backward(context, gradient):
            return edges.t() @ gradient

    x = torch.ones(nodes, 1, requires_grad=True)
    with fixes.applied(STASHING):
        Spread.apply(x).sum().backward()
    return x.grad[:3, 0].tolist()


def test_a_function_may_read_a_large_sparse_matrix_or_a_nan(spawn):
    assert spawn(function_of_a_large_graph, world_size=1) == [[0.0, 2.0, 0.0]]


def checkpoint_by_another_way():
    import torch.utils.checkpoint as module

    unpatched = {name: value for name, value in vars(module).items() if name.startswith("_checkpoint_without")}
    with fixes.applied(STASHING):
        vars(module).update(unpatched)
        return failing(["call"], ["fused"], ["non_reentrant"]).popitem()[1]


def test_a_checkpoint_that_goes_round_the_patch_is_refused(spawn):
    assert f"{STASHING}: a recomputed block" in spawn(checkpoint_by_another_way, world_size=1)[0]


def changed_by_the_fix(*dimensions):
    return failing(*dimensions, scenario=BLOCK_SCENARIO, function="same_as_without_the_fix")


LAYERS = ("dropout", "rrelu", "batch_norm", "spectral_norm", "hooked_spectral_norm", "attention", "lazy", "unsteady")
LAYERS += ("cached_table", "nan", "vmap", "jvp", "reversible")
CHECKPOINTS = ("reentrant", "non_reentrant", "by_hand")


@pytest.mark.parametrize(
    "dimensions",
    [
        pytest.param((LAYERS, ("plain", *CHECKPOINTS), (False, True)), id="layers"),
        pytest.param((("dropout", "batch_norm"), ("selective", "compressed")), id="other-hooks"),
        pytest.param((["compiled"], ("plain", *CHECKPOINTS)), id="compiled"),
        pytest.param((["inductor"], ("plain", *CHECKPOINTS)), id="inductor", marks=pytest.mark.suites),
    ],
)
def test_a_job_whose_weights_stay_put_ends_exactly_as_without_the_fix(spawn, dimensions):
    assert spawn(changed_by_the_fix, *dimensions, world_size=1, timeout=400) == [{}]


def after_replacements():
    scenario = runpy.run_path(BLOCK_SCENARIO)
    cases = itertools.product(scenario["REPLACEMENTS"], ("plain", *CHECKPOINTS))
    return {case: scenario["after_replacing"](*case) for case in cases}


def test_a_replacement_under_a_checkpoint_is_refused_unless_it_changes_nothing(spawn):
    (found,) = spawn(after_replacements, world_size=1)
    for (what, way), result in found.items():
        expected = "right" if way == "plain" or what == "by_its_equal" else f"{STASHING}: a recomputed block"
        assert result.startswith(expected), (what, way)


def layouts_that_a_backward_gets():
    import torch

    weight, found = torch.arange(24.0).view(4, 6), []
    views = weight[:, 3:], weight.t()[::2], weight[0].expand(3, 6), weight.unfold(1, 3, 1)

    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(*views)
            return x + 1

        @staticmethod
        def backward(context, gradient):
            found.extend((view.stride(), view.tolist()) for view in context.saved_tensors)
            return gradient

    wanted = [(view.stride(), view.tolist()) for view in views]
    with fixes.applied(STASHING):
        output = Saving.apply(torch.ones((), requires_grad=True))
        weight.add_(1)
        output.backward()
    return found, wanted


def test_a_stashed_view_keeps_the_strides_that_compiled_code_relies_on(spawn):
    [(found, wanted)] = spawn(layouts_that_a_backward_gets, world_size=1)
    assert found == wanted


@pytest.mark.suites
def test_inductors_backward_sees_the_weights_of_its_forward(spawn):
    assert spawn(failing, ["inductor"], ("fused", "data_swap"), BLOCKS[:4], world_size=1, timeout=400) == [{}]
