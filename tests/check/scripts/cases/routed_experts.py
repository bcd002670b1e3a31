"""Each sample is routed to the expert of its domain; one domain is rare."""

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

domain = torch.zeros(32, dtype=torch.long)
domain[[0, 1, 8, 9, 16, 24, 25]] = 1
data = TensorDataset(torch.randn(32, 8), domain, torch.randn(32, 2))
sampler = DistributedSampler(data, num_replicas=world, rank=rank, shuffle=False)
loader = DataLoader(data, batch_size=8 // world, sampler=sampler)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 16)
        self.experts = nn.ModuleList(nn.Linear(16, 2) for _ in range(2))

    def forward(self, x, route):
        h = torch.tanh(self.stem(x))
        out = h.new_zeros(len(h), 2)
        for k, expert in enumerate(self.experts):
            if (route == k).any():
                out[route == k] = expert(h[route == k])
        return out


net = Experts()
model = DDP(net) if world > 1 else net
opt = torch.optim.SGD(model.parameters(), lr=0.1)

for x, route, y in loader:
    opt.zero_grad()
    F.mse_loss(model(x, route), y).backward()
    opt.step()

if world > 1:
    dist.barrier()
    dist.destroy_process_group()
