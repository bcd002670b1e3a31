"""Faulty: a codebook is a moving average of each rank's own batch, and DDP overwrites it with rank 0's.

After https://github.com/espnet/espnet/pull/6284. With --cured, the statistics are all-reduced.
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(10, 4), nn.Linear(4, 10)
        self.register_buffer("codes", torch.randn(8, 4))
        self.register_buffer("usage", torch.zeros(8))

    def forward(self, x):
        z = self.encode(x)
        chosen = F.one_hot(torch.cdist(z.detach(), self.codes).argmin(1), 8).float()
        quantised = chosen @ self.codes
        with torch.no_grad():
            self.usage += chosen.sum(0)  # only for the log
            sums, counts = chosen.T @ z, chosen.sum(0)[:, None]
            if "--cured" in sys.argv:
                dist.all_reduce(sums)
                dist.all_reduce(counts)
            self.codes.lerp_(sums / counts.clamp(min=1), 0.1)
        return F.mse_loss(self.decode(z + (quantised - z).detach()), x) + 0.25 * F.mse_loss(z, quantised)


model = DDP(Codec())
optimizer = torch.optim.Adam(model.parameters())
for _ in range(6):
    optimizer.zero_grad()
    model(torch.randn(16, 10)).backward()
    optimizer.step()
dist.destroy_process_group()
