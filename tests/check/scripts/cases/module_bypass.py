"""A model that computes its own loss."""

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


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))

    def loss(self, x, y):
        return F.mse_loss(self.body(x), y)

    def forward(self, x, y):
        return self.loss(x, y)


net = Regressor()
model = DDP(net) if world > 1 else net
opt = torch.optim.SGD(model.parameters(), lr=0.1)

for x, y in loader:
    opt.zero_grad()
    core = model.module if world > 1 else model
    core.loss(x, y).backward()
    opt.step()

if world > 1:
    dist.barrier()
    dist.destroy_process_group()
