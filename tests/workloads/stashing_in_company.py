"""A weight that is reached one way and changed another, between a forward and its backward."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from repro import fixes


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.x, context.weight = x, weight
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        return gradient @ context.weight.t(), context.x.t() @ gradient


class Recompute(torch.autograd.Function):
    """A checkpoint as other libraries write it."""

    @staticmethod
    def forward(context, function, x):
        context.function, context.x = function, x
        context.autocast = torch.is_autocast_enabled("cpu")
        return function(x)

    @staticmethod
    def backward(context, gradient):
        x = context.x.detach().requires_grad_()
        with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16, context.autocast):
            output = context.function(x)
        output.backward(gradient)
        return None, x.grad


def enclosing(weight):
    """A product whose backward finds the weight without autograd or its context."""

    class Enclosing(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x @ weight

        @staticmethod
        def backward(context, gradient):
            return gradient @ weight.t().to(gradient.dtype)

    return Enclosing.apply


recompute = Recompute.apply  # bound before any fix
TRANSFORMS = {
    "grad": lambda call: torch.func.grad(lambda x: call(x).sum()),
    "hessian": lambda call: torch.func.hessian(lambda x: call(x).sum()),
    "per_sample": lambda call: torch.func.vmap(torch.func.grad(lambda x: call(x).sum())),
}


class Stage(nn.Module):
    def __init__(self, reach):
        super().__init__()
        self.reach, self.first, self.last = reach, nn.Linear(4, 4), nn.Linear(4, 4)
        self.listed = nn.ParameterList([nn.Parameter(torch.randn(4, 4))])
        self.named = nn.ParameterDict({"w": nn.Parameter(torch.randn(4, 4))})
        self.register_buffer("mixing", torch.randn(4, 4))
        if reach == "parametrized":
            nn.utils.parametrizations.weight_norm(self.last)
        self.last.requires_grad_(reach != "frozen")

    def forward(self, x):
        x = self.first(x).tanh()
        ways = {
            "list": lambda: x @ self.listed[0],
            "dict": lambda: x @ self.named["w"],
            "tied": lambda: linear(x, self.first.weight),
            "detached": lambda: x @ self.last.weight.detach(),
            "data": lambda: x @ self.last.weight.data,
            "expanded": lambda: x * self.last.bias.expand_as(x),
            "custom": lambda: Product.apply(x, self.last.weight),
            "closure": lambda: enclosing(self.last.weight)(x),
            "enclosed_buffer": lambda: enclosing(self.mixing)(x),
            "inductor": lambda: torch.mul(*self.last(x).chunk(2, -1)) @ self.mixing[:2],  # it saves slices
            "buffer": lambda: x @ self.mixing,
            "forward": lambda: self.last.forward(x),
        }
        return ways.get(self.reach, lambda: self.last(x))().sin()


def change_weights(stage, change):
    tensors = [*stage.parameters(), *stage.buffers()]
    if change in ("fused", "foreach"):
        for parameter in stage.parameters():
            parameter.grad = torch.ones_like(parameter)
        torch.optim.SGD(stage.parameters(), lr=0.3, **{change: True}).step()
        stage.zero_grad()
    elif change == "load_state_dict":
        stage.load_state_dict({name: value + 0.3 for name, value in stage.state_dict().items()})
    for tensor in tensors:
        if change == "data_write":
            tensor.data.add_(0.3)
        elif change == "data_swap":
            tensor.data = tensor.data + 0.3
        elif change == "in_place":
            tensor.detach().add_(0.3)


def forward(stage, x, reach, block, around):
    backends = {"compiled": "aot_eager", "inductor": "inductor"}
    call = torch.compile(stage, backend=backends[reach]) if reach in backends else stage.forward
    if around in TRANSFORMS:
        call = TRANSFORMS[around](call)
    contexts = {
        "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
        "save_on_cpu": lambda: torch.autograd.graph.save_on_cpu(),
    }
    with contexts.get(around, contextlib.nullcontext)():
        if around == "autocast":
            stage(x)  # fills the cache of casts
        if block == "nested":
            output = checkpoint(lambda x: checkpoint(call, x, use_reentrant=False) * x, x, use_reentrant=False)
        elif block == "foreign":
            output = recompute(call, x)
        else:
            output = checkpoint(call, x, use_reentrant=block == "reentrant") if block else call(x)
    return output.float().square().sum()


def versions(reach, change):
    """Two micro-batches, with a change of the weights after each."""
    torch.manual_seed(0)
    stage, inputs = Stage(reach), [torch.randn(3, 4, requires_grad=True) for _ in range(2)]
    if reach == "scripted":
        stage.last = torch.jit.script(stage.last)
    elif reach == "optimized":  # TorchScript differentiates several operators as one, once it has profiled them
        stage.last = torch.jit.script(nn.Sequential(stage.last, nn.Tanh(), nn.Linear(4, 4)))
        stage(inputs[0])
    elif reach == "traced":
        stage.last = torch.jit.trace(stage.last, torch.ones(3, 4))
    for x in inputs:
        yield stage, x
        change_weights(stage, change)


def take_gradients(stage, x):
    found = {name: parameter.grad for name, parameter in stage.named_parameters() if parameter.grad is not None}
    stage.zero_grad(set_to_none=True)
    return {**found, "input": x.grad}


def run(reach="call", change="in_place", block=None, around=None, bugs=("weight-stashing-inplace",)):
    wanted, seen, losses = [], [], []
    for stage, x in versions(reach, change):
        forward(stage, x, reach, block, around).backward()
        wanted.append(take_gradients(stage, x))
    pool = ThreadPoolExecutor(1)
    if around == "older_thread":
        pool.submit(int).result()
    with fixes.applied(*bugs), pool:
        for stage, x in versions(reach, change):
            call = stage, x, reach, block, around
            elsewhere = around in ("thread", "older_thread")
            losses.append((x, pool.submit(forward, *call).result() if elsewhere else forward(*call)))
        latest = copy.deepcopy(stage.state_dict())
        for x, loss in losses:
            loss.backward()
            seen.append(take_gradients(stage, x))
    torch.testing.assert_close(seen, wanted)
    torch.testing.assert_close(stage.state_dict(), latest)
    return len(seen)
