"""Checkpoints and torch.compile, sound or with the fault that is named.

python recomputed.py CASE [BACKEND]
"""

import functools
import itertools
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

CASE, BACKEND = [*sys.argv[1:], "aot_eager"][:2]
SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
LEFTOVERS = itertools.count()
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)


class Frugal(torch.autograd.Function):
    """A checkpoint of another library, which restores no random state."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            torch.autograd.backward(ctx.block(x), gradient)
        return None, x.grad


class Spike(torch.autograd.Function):
    """A surrogate gradient differs from its forward on purpose."""

    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return (x > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            return torch.autograd.grad(x.sigmoid(), x, gradient)


def padded(x):
    """Stands for a kernel that leaves its padding uninitialised: nothing reads the last rows, and they change."""
    return torch.cat([x, torch.full((4, 16), float(next(LEFTOVERS)))]).sin()


def block():
    return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.3))


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.router, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 2)
        self.first, self.second = block(), block()
        self.gain = self.late_gain = 1.0

    def routed(self, x):
        shares = self.router(x).softmax(-1)
        self.balance = shares.pow(2).mean()
        return self.second(x * shares * self.gain)

    def forward(self, x, y):
        x = checkpoint(self.first, self.stem(x), use_reentrant=False, preserve_rng_state=CASE != "random_state")
        x = Frugal.apply(self.routed, x) if CASE == "other_library" else checkpoint(self.routed, x, use_reentrant=True)
        x = checkpoint(lambda x: padded(x)[:8], x, use_reentrant=False, preserve_rng_state=False, context_fn=SELECTIVE)
        x = checkpoint(padded, x, use_reentrant=True)[:8]
        if CASE == "late_flag":
            x = checkpoint(lambda x: (x * self.late_gain).sin(), x, use_reentrant=False)
        self.gain += CASE == "changed_flag"
        self.late_gain += 1
        loss = F.mse_loss(self.head(x + Spike.apply(x)), y)
        return loss + self.balance if CASE == "stored_loss" else loss


class Compiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body, self.head = nn.Linear(8, 16), block(), nn.Linear(16, 2)

    def forward(self, x, y):
        x = self.stem(x)
        x = x + self.body(x.detach() if CASE == "compiled_branch" and torch.compiler.is_compiling() else x)
        if CASE == "compiled_token_mean":
            return ((self.head(x) - y) ** 2 * (y > 0)).sum() / (y > 0).sum()
        return F.mse_loss(self.head(x), y)


def lossy_backend(graph, inputs):
    """Keeps every value, and halves the gradient of each tanh."""
    for node in graph.graph.nodes:
        if node.target is torch.tanh:
            node.target = halved_tanh
    graph.recompile()
    return graph.forward


def halved_tanh(x):
    return (x.tanh() + x.tanh().detach()) / 2


if CASE.startswith("compiled"):
    model = torch.compile(DDP(Compiled()), backend=lossy_backend if CASE == "compiled_wrongly" else BACKEND)
else:
    model = DDP(Checkpointed())
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(4):
    optimizer.zero_grad()
    model(torch.randn(8, 8), torch.randn(8, 2)).backward()
    optimizer.step()
assert counters["stats"]["unique_graphs"] <= 1, "watching broke the graph up, or had it compiled again"
dist.barrier()
dist.destroy_process_group()
