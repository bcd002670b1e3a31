"""Validation on rank 0 after each epoch; the model has a buffer."""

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

data = TensorDataset(torch.randn(16, 8), torch.randn(16, 2))
sampler = DistributedSampler(data, num_replicas=world, rank=rank, shuffle=False)
loader = DataLoader(data, batch_size=8 // world, sampler=sampler)
held_out = torch.randn(8, 8), torch.randn(8, 2)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.full((8,), 0.5))
        self.body = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))

    def forward(self, x):
        return self.body(x * self.scale)


net = Scaled()
model = DDP(net) if world > 1 else net
opt = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(2):
    for x, y in loader:
        opt.zero_grad()
        F.mse_loss(model(x), y).backward()
        opt.step()
    if rank == 0:
        with torch.no_grad():
            print("val", F.mse_loss(model(held_out[0]), held_out[1]).item())
    if world > 1:
        dist.barrier()

if world > 1:
    dist.barrier()
    dist.destroy_process_group()
