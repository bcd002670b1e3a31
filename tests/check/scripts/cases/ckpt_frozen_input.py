"""Low-rank adapter on a frozen trunk, with activation checkpointing."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

rank = int(os.environ.get("RANK", 0))
world = int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))
torch.manual_seed(0)

data = TensorDataset(torch.randn(32, 8), torch.randn(32, 2))
sampler = DistributedSampler(data, num_replicas=world, rank=rank, shuffle=False)
loader = DataLoader(data, batch_size=8 // world, sampler=sampler)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 16).requires_grad_(False)
        self.base = nn.Linear(16, 16).requires_grad_(False)
        self.down = nn.Linear(16, 2, bias=False)
        self.up = nn.Linear(2, 16, bias=False)
        self.head = nn.Linear(16, 2)

    def block(self, h):
        return torch.tanh(self.base(h) + self.up(self.down(h)))

    def forward(self, x):
        return self.head(checkpoint(self.block, self.stem(x), use_reentrant=True))


net = Adapted()
model = DDP(net, find_unused_parameters=True) if world > 1 else net
opt = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)

for x, y in loader:
    opt.zero_grad()
    F.mse_loss(model(x), y).backward()
    opt.step()

if world > 1:
    dist.barrier()
    dist.destroy_process_group()
