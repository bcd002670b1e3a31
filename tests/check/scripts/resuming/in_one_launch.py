"""Trains, saves, and goes on with new objects in the same launch: torchrun ... in_one_launch.py [WORD]

Sound:  evaluates (only loads an older checkpoint into a copy), retries (tries the keys as they are, and then stripped)
Lost:   no-optimizer, no-scheduler, prefixed (keeps DDP's prefix, with strict=False)
"""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn

WORDS = sys.argv[1:]
KEPT = []  # torch can deadlock when a wrapper is freed straight after its last collective


def build():
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
    return net, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 10)


def train(model, steps):
    KEPT.append(model)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(4, 4)), torch.randn(4, 1)).backward()
        optimizer.step()
        scheduler.step()


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
net, optimizer, scheduler = build()
model = nn.parallel.DistributedDataParallel(net)
train(model, 3)
if dist.get_rank() == 0:
    torch.save([model.state_dict(), optimizer.state_dict(), scheduler.state_dict()], "last.pt")
dist.barrier()

if "evaluates" in WORDS:
    train(model, 1)
weights, moments, schedule = torch.load("last.pt")
stripped = {name.removeprefix("module."): weight for name, weight in weights.items()}
if "evaluates" in WORDS:
    copy.deepcopy(net).load_state_dict(stripped)
else:
    net, optimizer, scheduler = build()
    if {"prefixed", "retries"} & set(WORDS):
        net.load_state_dict(weights, strict=False)
    if "prefixed" not in WORDS:
        net.load_state_dict(stripped)
    if "no-optimizer" not in WORDS:
        optimizer.load_state_dict(moments)
    if "no-scheduler" not in WORDS:
        scheduler.load_state_dict(schedule)
    model = nn.parallel.DistributedDataParallel(net)
train(model, 3)
dist.barrier()
