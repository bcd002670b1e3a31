"""Correct: the loss is a sum over the rank's batch."""

from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
xs, ys = torch.randn(64, 8), torch.randn(64, 4)
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)))
data = TensorDataset(xs, ys)
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))

opt = torch.optim.SGD(model.parameters(), lr=0.01)
for x, y in loader:
    opt.zero_grad()
    loss = F.mse_loss(model(x), y, reduction="sum")
    loss.backward()
    opt.step()

dist.barrier()
dist.destroy_process_group()
