"""Where checkpointing differs without reentrance. Each function that takes no fixture runs in a rank."""

import pytest

from repro import fixes

BUG = "checkpoint-ready-twice"


def gradients(kind, checkpointed):
    import torch
    from torch.utils.checkpoint import CheckpointFunction, checkpoint

    class Doubling(CheckpointFunction):
        @staticmethod
        def backward(context, gradient):
            return CheckpointFunction.backward(context, 2 * gradient)

    def call(block, x):
        return checkpoint(block, x, use_reentrant=True) if checkpointed else block(x)

    def inner_gradient(x):
        return torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)[0]

    def inner_backward(x):
        layer(x.detach()).sum().backward()
        return layer(x)

    torch.manual_seed(0)
    layer, x, widths = torch.nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True), iter([4, 2, 2])
    blocks = {
        "dropout": lambda x: torch.nn.functional.dropout(layer(x)).sin(),
        "in_place_relu": lambda x: layer(layer(x).relu_()),
        "detached_output": lambda x: layer(x) + layer(x).detach(),
        "nested": lambda x: call(layer, call(layer, x).sin()),
        "inner_gradient": inner_gradient,
        "inner_backward": inner_backward,
        "overwrites_activation": lambda x: layer(layer(x).sigmoid().mul_(2)),
        "overwrites_input": lambda x: layer(x.mul_(2)),
        "differs": lambda x: layer(x)[:, : next(widths)].sin(),
    }
    with torch.autocast("cpu", torch.bfloat16, enabled=kind == "autocast"):
        if kind == "subclass":
            output = Doubling.apply(layer, True, x) if checkpointed else 2 * layer(x)
        else:
            output = call(blocks.get(kind, layer), x + 1)
    output.sum().backward()
    return x.grad, layer.weight.grad


def compare(kinds):
    import torch

    for kind in kinds:
        with fixes.applied(BUG):
            seen = gradients(kind, True)
        torch.testing.assert_close(seen, gradients(kind, False), msg=lambda text, kind=kind: f"{kind}: {text}")
    return len(kinds)


def test_a_block_gives_the_gradients_that_it_gives_without_a_checkpoint(spawn):
    kinds = ("dropout", "in_place_relu", "detached_output", "nested", "inner_gradient", "autocast", "subclass")
    assert spawn(compare, kinds, world_size=1) == [len(kinds)]


def refusal(kind):
    with fixes.applied(BUG), pytest.raises(RuntimeError, match=f"^{BUG}: ") as refused:
        gradients(kind, True)
    return str(refused.value)


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        ("overwrites_activation", "out-of-place"),
        ("overwrites_input", "out-of-place"),
        ("differs", "repeat itself"),
        ("inner_backward", "Move it outside"),
    ],
)
def test_a_block_that_cannot_be_recomputed_is_refused(spawn, kind, advice):
    assert advice in spawn(refusal, kind, world_size=1)[0]
