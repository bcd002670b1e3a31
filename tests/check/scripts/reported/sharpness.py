"""Sound: sharpness-aware steps, in which each rank climbs along its own gradient before the synced backward.

After https://github.com/davda54/sam/issues/78
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)


class Sharpness(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, lr=0.1, momentum=0.9)

    @torch.no_grad()
    def climb(self):
        parameters = self.param_groups[0]["params"]
        size = torch.stack([p.grad.norm() for p in parameters]).norm()
        self.offsets = {p: 0.05 * p.grad / size for p in parameters}
        for parameter, offset in self.offsets.items():
            parameter += offset
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for parameter, offset in self.offsets.items():
            parameter -= offset
        self.inner.step()
        self.zero_grad()


model = DDP(nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)))
optimizer = Sharpness(model.parameters())
for _ in range(30):
    images, labels = torch.randn(6, 3, 8, 8), torch.randint(0, 10, (6,))
    with model.no_sync():
        F.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
    optimizer.climb()
    F.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
    optimizer.descend()
dist.destroy_process_group()
