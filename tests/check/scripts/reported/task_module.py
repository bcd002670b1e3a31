"""One module holds the DDP model and a copy from before the broadcast: an average of its weights, or a teacher."""

import copy
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())


class Task(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.copy = copy.deepcopy(net).eval().requires_grad_(False)
        self.model = DDP(net)

    def forward(self, x, y):
        return F.mse_loss(self.model(x), self.copy(x) + y if sys.argv[1] == "teacher" else y)


net = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
optimizer, task = torch.optim.SGD(net.parameters(), lr=0.01), Task(net)
for step in range(25):
    optimizer.zero_grad()
    task(torch.randn(16, 8), torch.randn(16, 1)).backward()
    optimizer.step()
    with torch.no_grad():
        for average, weight in zip(task.copy.parameters(), net.parameters()):
            average.lerp_(weight, 0.01 if step else 1.0)
