"""Runs on any torch from 1.11. Sound, or with the fault that is named.

python any_torch.py CASE
"""

import random
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

CASE = sys.argv[1]


class Gather(torch.autograd.Function):
    """Its backward keeps this rank's share, and drops what the other ranks' losses ask of it."""

    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, gradient):
        if CASE == "sound":
            gradient = gradient.clone()
            dist.all_reduce(gradient)
        return gradient.chunk(dist.get_world_size())[dist.get_rank()]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 16), nn.Linear(16, 2)
        self.first = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Dropout(0.3))
        self.second = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.3))

    def forward(self, x):
        x = checkpoint(self.first, self.stem(x), use_reentrant=True, preserve_rng_state=CASE != "reentrant")
        x = checkpoint(self.second, x, use_reentrant=False)
        if CASE == "vector":
            x = x * checkpoint(noisy, self.stem.bias, use_reentrant=False, preserve_rng_state=False)
        if CASE in ("sound", "gather"):
            x = x - Gather.apply(x).mean(0)
        return self.head(x)


def noisy(vector):
    return vector * torch.rand(len(vector))


class Samples(torch.utils.data.Dataset):
    """Its generator passes for one of Python's, but will not give its state."""

    def __init__(self):
        self.generator = type("Random", (random.SystemRandom,), {"__module__": "random"})()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.generator.random()


if CASE == "compiles":
    torch.compile(noisy)
if CASE == "decorator":
    torch.compile(backend="eager")
dist.init_process_group("gloo")
if CASE == "workers":
    list(torch.utils.data.DataLoader(Samples(), num_workers=2))
torch.manual_seed(dist.get_rank())
model = DDP(Net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    optimizer.zero_grad()
    F.mse_loss(model(torch.randn(8, 8)), torch.randn(8, 2)).backward()
    optimizer.step()
dist.barrier()
