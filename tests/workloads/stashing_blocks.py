"""Blocks that a careless stash would disturb, and things that can be replaced under a checkpoint."""

import contextlib
import functools
import types

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from repro import fixes


class Rerun(torch.autograd.Function):
    """A checkpoint written by hand."""

    @staticmethod
    def forward(context, block, x):
        context.block, context.random_state = block, torch.get_rng_state()
        context.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(context, gradient):
        x = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad(), torch.random.fork_rng([]):
            torch.set_rng_state(context.random_state)
            output = context.block(x)
        output.backward(gradient)
        return None, x.grad


class Reversible(torch.autograd.Function):
    """It backpropagates inside its backward like a checkpoint, but from a tensor that is not its output."""

    @staticmethod
    def forward(context, layer, x, y):
        outputs = x + 0, y + layer(x)
        context.layer = layer
        context.save_for_backward(*outputs)
        return outputs

    @staticmethod
    def backward(context, of_x, of_y):
        x = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            context.layer(x).backward(of_y)
        return None, of_x + x.grad, of_y


def selective(block, x):
    contexts = functools.partial(
        torch.utils.checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )
    return checkpoint(block, x, use_reentrant=False, context_fn=contexts)


def compressed(block, x):
    """Hooks that treat a parameter differently from an activation."""
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor if isinstance(tensor, nn.Parameter) else tensor.detach().half().to(tensor.dtype),
        lambda tensor: tensor,
    ):
        return block(x)


WAYS = {
    "plain": lambda block, x: block(x),
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "non_reentrant": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "by_hand": Rerun.apply,
    "selective": selective,
    "compressed": compressed,
}


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def unsteady():
    """Like a kernel that adds in any order, it rounds differently each time."""
    noise = torch.Generator().manual_seed(0)
    return Apply(lambda x: x * (1 + 1e-6 * torch.randn(x.shape, generator=noise)))


def cached_table():
    table = functools.lru_cache(None)(lambda: torch.arange(8.0).cos())
    return Apply(lambda x: x * table())


def with_nan():
    marks = torch.tensor([1.0, float("nan")] * 4)
    return Apply(lambda x: x * marks.nan_to_num() + (x.detach() * marks).exp().nan_to_num())


def reversible():
    layer = nn.Tanh()
    return Apply(lambda x: torch.mul(*Reversible.apply(layer, x, x.cos())))


LAYERS = {
    "reversible": reversible,
    "dropout": nn.Dropout,
    "rrelu": nn.RReLU,
    "batch_norm": lambda: nn.BatchNorm1d(8),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "hooked_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 8),
    "lazy": lambda: nn.LazyLinear(8),
    "unsteady": unsteady,
    "cached_table": cached_table,
    "nan": with_nan,
    "vmap": lambda: Apply(torch.vmap(torch.sin)),
    "jvp": lambda: Apply(lambda x: torch.func.jvp(torch.sin, (x,), (x,))[1]),
    "compiled": lambda: torch.compile(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), backend="aot_eager", fullgraph=True),
    "inductor": lambda: torch.compile(nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh()), fullgraph=True),
}


def train(layer, way, autocast, bugs):
    """Two steps. Each runs the block twice before its backward, so a block's own buffers move in between."""
    torch.manual_seed(0)
    with fixes.applied(*bugs):
        block = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), LAYERS[layer](), nn.Tanh(), nn.Linear(8, 8))
        x = torch.randn(4, 8, requires_grad=True)
        optimizer = torch.optim.SGD(block.parameters(), lr=0.1)
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16) if autocast else contextlib.nullcontext():
                loss = WAYS[way](block, WAYS[way](block, x).float()).float().square().mean()
            loss.backward()
            optimizer.step()
    return block.state_dict(), x.grad, torch.get_rng_state()


def same_as_without_the_fix(layer, way, autocast=False, bugs=("weight-stashing-inplace",)):
    torch.testing.assert_close(train(layer, way, autocast, bugs), train(layer, way, autocast, ()), rtol=0, atol=0)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.activation = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()
        self.register_buffer("scale", torch.ones(8))
        self.gain, self.settings = 1.0, types.SimpleNamespace(shift=torch.zeros(8), rounds=2)

    def forward(self, x):
        x = self.norm(self.layer(x)) * self.scale * self.gain + self.settings.shift
        for _ in range(self.settings.rounds):
            x = self.activation(x)
        return x.sin()


def assign(block, step):
    block.load_state_dict(
        {name: value + step for name, value in block.layer.state_dict(prefix="layer.").items()}, False, True
    )


REPLACEMENTS = {
    "buffer": lambda block: setattr(block, "scale", block.scale / 2),
    "weight": lambda block: setattr(block.layer, "weight", nn.Parameter(block.layer.weight + torch.eye(8))),
    "slightly": lambda block: setattr(block, "scale", block.scale * (1 + 1e-4)),
    "assigned": lambda block: assign(block, 0.3),
    "layer": lambda block: setattr(block, "layer", nn.Linear(8, 8)),
    "activation": lambda block: setattr(block, "activation", nn.Sigmoid()),
    "number": lambda block: setattr(block, "gain", 0.5),
    "elsewhere": lambda block: setattr(block.settings, "shift", torch.ones(8)),
    "rounds": lambda block: setattr(block.settings, "rounds", 1),
    "mode": lambda block: block.eval(),
    "by_its_equal": lambda block: setattr(block, "scale", block.scale.clone()),
}


def after_replacing(what, way, bugs=("weight-stashing-inplace",)):
    """The input's gradient is "right" or "wrong", or else the backward's error is returned."""
    torch.manual_seed(0)
    block, x = Gated(), torch.randn(4, 8, requires_grad=True)
    (wanted,) = torch.autograd.grad(block(x).sum(), x)
    with fixes.applied(*bugs):
        loss = WAYS[way](block, x).sum()
        REPLACEMENTS[what](block)
        try:
            loss.backward()
        except RuntimeError as error:
            return str(error)
    return "right" if torch.equal(x.grad, wanted) else "wrong"
