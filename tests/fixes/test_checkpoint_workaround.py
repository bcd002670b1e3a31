"""checkpoint-ready-twice, on blocks that differ without reentrance. Functions without a fixture run in a rank."""

import pytest

from repro import fixes

BUG = "checkpoint-ready-twice"
REPEATABLE = ("dropout", "in_place_relu", "detached_output", "nested", "autocast", "subclass")
NEED_REENTRANCE = ("inner_backward", "transform")


def train(kind, repeats, wrapped):
    """The gradients of three steps, and whether the block's last forward ran with a graph, as without reentrance."""
    import torch
    from torch.utils.checkpoint import CheckpointFunction, checkpoint

    class Doubling(CheckpointFunction):
        @staticmethod
        def backward(context, gradient):
            return CheckpointFunction.backward(context, 2 * gradient)

    def inner_backward(x):
        if torch.is_grad_enabled():
            extra.square().backward()
        return layer(x)

    def block(x):
        graphs.append(torch.is_grad_enabled())
        return blocks.get(kind, layer)(x)

    class Model(torch.nn.Module):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16, enabled=kind == "autocast", cache_enabled=False):
                for _ in range(repeats):
                    graphs.clear()
                    x = (
                        Doubling.apply(block, True, x)
                        if kind == "subclass"
                        else checkpoint(block, x, use_reentrant=True)
                    )
            return x

    torch.manual_seed(0)
    model, graphs, gradients, extra = Model(), [], [], torch.ones((), requires_grad=True)
    layer = model.layer = torch.nn.Linear(4, 4)
    blocks = {
        "dropout": lambda x: torch.nn.functional.dropout(layer(x)).sin(),
        "in_place_relu": lambda x: layer(layer(x).relu_()),
        "detached_output": lambda x: layer(x) + layer(x).detach(),
        "nested": lambda x: checkpoint(torch.sin, layer(x), use_reentrant=True),
        "inner_backward": inner_backward,
        "transform": torch.func.grad(lambda x: layer(x).sin().sum()),
    }
    network = torch.nn.parallel.DistributedDataParallel(model) if wrapped else model
    for _ in range(3):
        output = network(torch.randn(3, 4, requires_grad=True))
        output.sum().backward()
        gradients.append([layer.weight.grad.clone(), extra.grad])
    return gradients, graphs[0]


def converted(kinds, repeats):
    import torch

    found = {}
    for kind in kinds:
        with fixes.applied(BUG):
            seen, found[kind] = train(kind, repeats, wrapped=True)
        wanted, _ = train(kind, repeats, wrapped=False)
        torch.testing.assert_close(seen, wanted, msg=lambda text, kind=kind: f"{kind}: {text}")
    return found


def test_a_job_with_the_bug_gets_the_setting_and_one_devices_gradients(spawn):
    assert spawn(converted, REPEATABLE, 2) == [{kind: kind != "subclass" for kind in REPEATABLE}] * 2


def test_a_healthy_job_stays_reentrant(spawn):
    kinds = (*REPEATABLE, *NEED_REENTRANCE)
    assert spawn(converted, kinds, 1) == [dict.fromkeys(kinds, False)] * 2


def refusal(kind):
    with fixes.applied(BUG), pytest.raises(RuntimeError, match=f"^{BUG}: ") as refused:
        train(kind, 2, wrapped=True)
    return str(refused.value)


@pytest.mark.parametrize("kind", NEED_REENTRANCE)
def test_a_block_that_needs_reentrance_and_has_the_bug_is_refused(spawn, kind):
    assert "do not checkpoint it" in spawn(refusal, kind)[0]


def gradient_with_the_fix_applied_after_freezing():
    import torch
    from torch.utils.checkpoint import checkpoint

    class Model(torch.nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], x, use_reentrant=True)

    model = Model(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    ddp = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    model[0].requires_grad_(False)
    model[1].weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", 10 * weight.grad))
    with fixes.applied(BUG):
        ddp(torch.tensor([1.0 + torch.distributed.get_rank()], requires_grad=True)).backward()
    return model[1].weight.grad.item()


def test_it_takes_on_a_wrapper_whose_parameters_have_been_frozen(spawn):
    assert spawn(gradient_with_the_fix_applied_after_freezing, backend="gloo") == [15.0] * 2


def gradient_behind_a_frozen_input():
    import torch
    from torch.utils.checkpoint import checkpoint

    layer = torch.nn.Linear(2, 1)
    with fixes.applied(BUG):
        checkpoint(layer, torch.ones(2), use_reentrant=True).backward()
    return layer.weight.grad.tolist()


def test_a_block_whose_gradients_reentrance_would_drop_gets_the_setting_at_once(spawn):
    assert spawn(gradient_behind_a_frozen_input, world_size=1) == [[[1.0, 1.0]]]
