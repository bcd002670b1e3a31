"""Faulty: a codebook has an optimizer of its own, which steps within the forward on the rank's own gradient.

After https://github.com/lucidrains/vector-quantize-pytorch/issues/222
"""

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
        self.encode, self.decode, self.codes = nn.Linear(10, 4), nn.Linear(4, 10), nn.Embedding(8, 4)
        self.fit_codes = torch.optim.SGD(self.codes.parameters(), lr=0.5)

    def forward(self, x):
        z = self.encode(x)
        chosen = torch.cdist(z, self.codes.weight).argmin(1)
        self.fit_codes.zero_grad()
        F.mse_loss(self.codes(chosen), z.detach()).backward()
        self.fit_codes.step()
        quantised = self.codes(chosen)
        return F.mse_loss(self.decode(z + (quantised - z).detach()), x) + F.mse_loss(z, quantised)


model = DDP(Codec())
optimizer = torch.optim.Adam(model.parameters())
for _ in range(6):
    optimizer.zero_grad()
    model(torch.randn(16, 10)).backward()
    optimizer.step()
dist.destroy_process_group()
