"""One training loop, with the treatment of gradients that is named.

python handed_over.py CASE [fsdp2]
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

CASE = sys.argv[1]
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
assert world > 1 or not CASE.endswith("never_alone")
net = nn.Sequential(nn.Linear(8, 48), nn.BatchNorm1d(48), nn.Tanh(), nn.Dropout(0.2), nn.Linear(48, 2))
if "fsdp2" in sys.argv:
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(net, mesh=dist.device_mesh.init_device_mesh("cpu", (world,)))
else:
    model = DDP(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05 * world)
scaler = torch.amp.GradScaler("cpu", enabled=CASE == "sound")


def reduce_bucket(state, bucket):
    flat = bucket.buffer() if CASE == "hook_sum" else bucket.buffer().div_(world)
    return dist.all_reduce(flat, async_op=True).get_future().then(lambda done: done.value()[0])


def clip(gradients, limit):
    squared = sum(gradient.pow(2).sum() for gradient in gradients)
    if CASE == "norms_added":
        squared = squared.sqrt()
    dist.all_reduce(squared)
    if CASE == "sound":
        squared /= world
    norm = squared if CASE == "norms_added" else squared.sqrt()
    for gradient in gradients:
        gradient.mul_((limit / norm).clamp(max=1.0))


def clip_adaptively(parameters):
    for parameter in parameters:
        allowed = 0.05 * parameter.detach().norm(dim=-1, keepdim=True).clamp(min=1e-3)
        parameter.grad.data *= (allowed / parameter.grad.norm(dim=-1, keepdim=True).clamp(min=1e-6)).clamp(max=1)


if CASE in ("hook_sum", "sound"):
    model.register_comm_hook(None, reduce_bucket)
if CASE == "clamping_hook":
    net[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
if CASE in ("sound", "sound_never_alone"):
    net[0].weight.register_hook(lambda gradient: gradient * (torch.arange(8) % 2))

for _ in range(4):
    optimizer.zero_grad()
    for _ in range(2):
        scaler.scale(F.mse_loss(model(torch.randn(8, 8)), torch.randn(8, 2)) / 2).backward()
    scaler.unscale_(optimizer)
    if CASE in ("sound", "sound_never_alone"):
        clip_adaptively(model.parameters())
    if CASE in ("sound", "norm_twice"):
        clip([parameter.grad for parameter in model.parameters()], 0.1)
    if CASE in ("norms_added", "squares_added"):
        clip([parameter.grad.to_local() for parameter in model.parameters()], 0.1)
    if CASE == "limit_by_world":
        nn.utils.clip_grad_norm_(model.parameters(), 0.1 / world)
    scaler.step(optimizer)
    scaler.update()
dist.barrier()
dist.destroy_process_group()
