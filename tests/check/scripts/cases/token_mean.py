"""Token tagging on padded sequences, with accumulation."""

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

tokens = torch.randint(0, 20, (64, 12))
labels = torch.randint(0, 5, (64, 12))
labels[torch.arange(12) >= torch.randint(1, 13, (64, 1))] = -100
data = TensorDataset(tokens, labels)
sampler = DistributedSampler(data, num_replicas=world, rank=rank, shuffle=False)
loader = DataLoader(data, batch_size=8 // world, sampler=sampler)

net = nn.Sequential(nn.Embedding(20, 16), nn.Tanh(), nn.Linear(16, 5))
model = DDP(net) if world > 1 else net
opt = torch.optim.SGD(model.parameters(), lr=0.1)
ACCUM = 2

batches = list(loader)
for start in range(0, len(batches), ACCUM):
    window = batches[start : start + ACCUM]
    for x, y in window:
        logits = model(x).flatten(0, 1)
        loss = F.cross_entropy(logits, y.flatten()) / ACCUM
        loss.backward()
    opt.step()
    opt.zero_grad()

if world > 1:
    dist.barrier()
    dist.destroy_process_group()
