"""One training loop, with the fault that is named.

python slips.py FAULT
"""

import os
import signal
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FAULT = sys.argv[1]
dist.init_process_group("gloo", timeout=timedelta(seconds=120))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(32, 8), torch.randn(32, 4))
torch.manual_seed(rank)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 64), nn.Linear(64, 4)

    def forward(self, x):
        hidden = self.stem(x)
        hidden = F.dropout(hidden.relu(), 0.1)
        return self.head(hidden.detach() if FAULT == "detached" else hidden)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        parts = [torch.empty_like(z) for _ in range(world)]
        dist.all_gather(parts, z)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.chunk(world)[rank]


sampler = DistributedSampler(data, seed=rank if FAULT == "sampler_seed" else 0)
loader = DataLoader(data, batch_size=4, sampler=sampler)
if FAULT == "own_shuffle":
    loader = DataLoader(data, batch_size=4, shuffle=True)
if FAULT == "four_shards":
    loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data, 4, rank, shuffle=False))
net, teacher = Net(), Net()
model = DDP(net, find_unused_parameters=FAULT == "detached")
if FAULT == "late_load" and rank == 0:
    net.load_state_dict(Net().state_dict())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for epoch in range(2):
    if FAULT != "no_set_epoch":
        sampler.set_epoch(epoch)
    for step, (x, y) in enumerate(loader):
        if FAULT == "skipped_batch" and (rank, step) == (1, 2):
            continue
        if FAULT == "killed" and (rank, step) == (1, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        if FAULT == "raises" and (rank, step) == (1, 2):
            raise ValueError("bad \x1b[2J sample")
        if FAULT != "no_zero_grad":
            optimizer.zero_grad()
        out = net(x) if FAULT in ("summed", "early_clip") else model(x)
        loss = F.mse_loss(out, teacher(x).detach() if FAULT == "own_teacher" else y)
        if FAULT == "autograd_grad":
            for parameter, gradient in zip(net.parameters(), torch.autograd.grad(loss, list(net.parameters()))):
                parameter.grad = gradient
            optimizer.step()
            sys.exit()
        if FAULT == "early_zero_grad":
            loss = loss / 2
        if FAULT == "masked":
            mask = (y > 0).float()
            loss = ((out - y) ** 2 * mask / mask.sum()).sum()
        if FAULT == "sliced_backward":
            loss = (Gather.apply(out).T @ Gather.apply(out)).pow(2).mean()
        if FAULT == "reduced_loss":
            dist.all_reduce(loss)
            loss = loss / world
        if FAULT == "two_backwards":
            out.abs().mean().backward(retain_graph=True)
        if FAULT == "nan" and step == 1:
            loss = loss / 0
        loss.backward()
        if FAULT == "early_clip":
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for parameter in model.parameters():
            if FAULT in ("summed", "early_clip"):
                dist.all_reduce(parameter.grad)
            if FAULT == "local_scale":
                parameter.grad /= loss.item()
        if FAULT != "early_zero_grad" or step % 2:
            optimizer.step()
        if FAULT == "lone_collective" and rank == 0:
            dist.broadcast(loss.detach(), src=1)
dist.barrier()
dist.destroy_process_group()
