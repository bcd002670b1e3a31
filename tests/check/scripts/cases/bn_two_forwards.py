"""Consistency loss between two views, with BatchNorm."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

rank = int(os.environ.get("RANK", 0))
world = int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))
torch.manual_seed(0)

data = TensorDataset(torch.randn(32, 8), torch.randn(32, 2))
sampler = DistributedSampler(data, num_replicas=world, rank=rank, shuffle=False)
loader = DataLoader(data, batch_size=8 // world, sampler=sampler)

net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 2))
model = DDP(net) if world > 1 else net
opt = torch.optim.SGD(model.parameters(), lr=0.1)

for x, y in loader:
    opt.zero_grad()
    first, second = model(x), model(x.flip(1))
    (F.mse_loss(first, y) + F.mse_loss(first, second)).backward()
    opt.step()

if world > 1:
    dist.barrier()
    dist.destroy_process_group()
