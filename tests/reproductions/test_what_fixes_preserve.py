"""What a reproduction's verdict cannot show about its fix. Each function that takes no fixture runs in a rank."""

import copy

import pytest

from repro import fixes, reproductions
from repro.core.outcome import Verdict
from repro.matrix import reproduce

STASHING = "weight-stashing-inplace"


def block_calls_with_the_checkpoint_fix():
    from repro.reproductions import checkpoint_ready_twice as script

    fixes.apply("checkpoint-ready-twice")
    model, calls = script.build(0), []
    model.block.register_forward_pre_hook(lambda *_: calls.append(None))
    output = model(script.data("cpu")[0, 0, :, :8], 2, reentrant=True)
    in_forward = len(calls)
    output.sum().backward()
    return in_forward, len(calls) - in_forward


def test_the_checkpoint_fix_still_recomputes(spawn):
    assert spawn(block_calls_with_the_checkpoint_fix, world_size=1) == [(2, 2)]


def weights_without_lightnings_own_cure(fixed):
    import torch

    from repro.launch.inside.rank import rank_context
    from repro.reproductions import static_graph_manual_unsynced as script

    del script.pl.strategies.DDPStrategy.post_backward  # the override that 2.6 added
    fixes.apply(*["static-graph-manual-unsynced"] * fixed)
    model = script.build(rank_context().rank)
    script.train(model, "report", rank_context().rank, torch.device(rank_context().device))
    return model[0].weight.tolist()


@pytest.mark.parametrize("fixed", [False, True])
def test_the_static_graph_manual_fix_does_the_work_of_lightnings_own(spawn, fixed):
    first, second = spawn(weights_without_lightnings_own_cure, fixed)
    assert (first == second) is fixed


def weights_with_a_strategy_of_ones_own():
    import torch

    from repro.launch.inside.rank import rank_context
    from repro.reproductions import static_graph_manual_unsynced as script

    class OwnStrategy(script.pl.strategies.DDPStrategy):
        def post_backward(self, closure_loss):
            pass

    del script.pl.strategies.DDPStrategy.post_backward
    fixes.apply("static-graph-manual-unsynced")
    script.pl.strategies.DDPStrategy = OwnStrategy
    model = script.build(rank_context().rank)
    script.train(model, "report", rank_context().rank, torch.device(rank_context().device))
    return model[0].weight.tolist()


def test_the_static_graph_manual_fix_outlasts_a_subclass_of_the_strategy(spawn):
    first, second = spawn(weights_with_a_strategy_of_ones_own)
    assert first == second


def refusal_of_the_bagua_fix():
    with pytest.raises(fixes.FixRefused) as refused:
        fixes.apply("bagua-manual-optimization")
    return str(refused.value), fixes.active()


def test_the_bagua_fix_refuses_without_the_strategy(spawn):
    [(message, active)] = spawn(refusal_of_the_bagua_fix, world_size=1)
    assert ("Bagua's strategy" in message, active) == (True, ())


def overwrite_an_activation():
    import torch

    fixes.apply(STASHING)
    output = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())(torch.ones(2))
    output.mul_(2)
    with pytest.raises(RuntimeError) as raised:
        output.sum().backward()
    return str(raised.value)


def test_the_stashing_fix_leaves_the_version_check_on(spawn):
    assert "modified by an inplace operation" in spawn(overwrite_an_activation, world_size=1)[0]


def layer_and_input(kind):
    import torch
    from torch import nn

    class Clamped(nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight.data.clamp(-0.1, 0.1)
            return super().forward(x)

    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.randn(4))

        def forward(self, x):
            return x * self.gain

    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    def tied():
        pair = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        pair[1].weight = pair[0].weight
        return pair

    torch.manual_seed(0)
    layers = {
        "convolution": lambda: nn.Sequential(nn.Conv1d(3, 3, 2), nn.BatchNorm1d(3)),
        "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
        "lstm": lambda: Recurrent(4, 4),
        "own_parameter": Scale,
        "tied": tied,
        "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        "clamped": lambda: Clamped(4, 4),
        "max_norm": lambda: nn.Embedding(5, 4, max_norm=0.5),
        "sparse": lambda: nn.Embedding(5, 4, sparse=True),
        "lazy": lambda: nn.LazyLinear(4),
        "traced": lambda: torch.jit.trace(nn.Sequential(nn.Linear(4, 4)), torch.ones(4)),
        "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(4, 4))),
    }
    x = torch.arange(4) if kind in ("max_norm", "sparse") else torch.randn(2, 3, 4, requires_grad=True)
    return layers[kind](), x


def one_backward(kind, fixed, overwritten):
    """The weights after the forward, and the gradients."""
    import torch

    with fixes.applied(*[STASHING] * fixed):
        layer, x = layer_and_input(kind)
        parameters = list(layer.parameters())
        loss = layer(x).sin().sum()
        weights = copy.deepcopy(layer.state_dict())
        if overwritten:
            with torch.no_grad():
                for parameter in parameters:
                    parameter.add_(1)
        loss.backward()
    assert all(a is b for a, b in zip(parameters, layer.parameters()))
    return weights, [tensor.grad.to_dense() for tensor in (*parameters, x) if tensor.requires_grad]


def compare_with_stock_torch(kinds, overwritten):
    import torch

    for kind in kinds:
        seen, wanted = one_backward(kind, True, overwritten), one_backward(kind, False, False)
        torch.testing.assert_close(seen, wanted, msg=lambda text, kind=kind: f"{kind}: {text}")
    return len(kinds)


def test_the_stashing_fix_keeps_the_weights_of_the_forward(spawn):
    kinds = ("convolution", "transformer", "lstm", "own_parameter", "tied", "weight_norm")
    assert spawn(compare_with_stock_torch, kinds, True, world_size=1) == [len(kinds)]


@pytest.mark.parametrize(
    "kinds",
    [("clamped", "max_norm", "sparse", "lazy"), pytest.param(("traced", "scripted"), marks=pytest.mark.torchscript)],
    ids="-".join,
)
def test_the_stashing_fix_changes_nothing_for_unusual_layers(spawn, kinds):
    assert spawn(compare_with_stock_torch, kinds, False, world_size=1) == [len(kinds)]


def gain_after_two_steps_in_one_call():
    import torch

    class Task(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(()))

        def training_step(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.25)
            for _ in range(2):
                optimizer.zero_grad()
                self.gain.square().backward()
                optimizer.step()

        forward = training_step  # as Lightning redirects it

    fixes.apply(STASHING)
    task = Task()
    task()
    return task.gain.item()


def test_the_stashing_fix_lets_a_training_step_update_its_own_parameter(spawn):
    assert spawn(gain_after_two_steps_in_one_call, world_size=1) == [0.25]


@pytest.mark.parametrize(
    ("bug_id", "name", "others"),
    [
        ("checkpoint-ready-twice", "static-graph", ()),
        ("checkpoint-ready-twice", "non-reentrant", ()),
        ("unused-parameters", "one-rank", ("unused-parameters",)),
        ("multi-optimizer-unused-parameters", "toggle", ("multi-optimizer-unused-parameters",)),
        ("static-graph-accumulation", "lightning", ("static-graph-accumulation",)),
    ],
)
def test_the_stashing_fix_is_harmless_to_ddp_and_lightning(launcher, bug_id, name, others):
    script = reproductions.script(bug_id)
    (variant,) = (variant for variant in script.variants if variant.name == name)
    attempt = reproduce.VariantExperiment(launcher, script, variant, (STASHING, *others), 120).outcome().attempt
    assert attempt.verdict is Verdict.MATCH, attempt.reason
