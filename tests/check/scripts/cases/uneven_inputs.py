"""Batches are dealt out to the ranks by hand."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

rank = int(os.environ.get("RANK", 0))
world = int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))
torch.manual_seed(0)

X, Y = torch.randn(36, 8), torch.randn(36, 2)
starts = list(range(0, len(X), 4))

net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
model = DDP(net) if world > 1 else net
opt = torch.optim.SGD(model.parameters(), lr=0.1)

mine = starts[rank::world]
per_step = 2 // world  # a global batch is two chunks of four
for i in range(0, len(mine), per_step):
    rows = torch.cat([torch.arange(s, s + 4) for s in mine[i : i + per_step]])
    opt.zero_grad()
    F.mse_loss(model(X[rows]), Y[rows]).backward()
    opt.step()

if world > 1:
    dist.barrier()
    dist.destroy_process_group()
