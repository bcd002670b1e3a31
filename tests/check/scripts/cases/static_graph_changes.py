"""An auxiliary head that is switched off after warm-up."""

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


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.main, self.aux = nn.Linear(8, 16), nn.Linear(16, 2), nn.Linear(16, 2)

    def forward(self, x, with_aux):
        h = torch.tanh(self.stem(x))
        return self.main(h) + self.aux(h) if with_aux else self.main(h)


net = TwoHeads()
model = DDP(net, static_graph=True) if world > 1 else net
opt = torch.optim.SGD(model.parameters(), lr=0.1)

for step, (x, y) in enumerate(loader):
    opt.zero_grad()
    F.mse_loss(model(x, with_aux=step < 2), y).backward()
    opt.step()

if world > 1:
    dist.barrier()
    dist.destroy_process_group()
