"""Faulty: DDP's sync flag is set between the forward and the backward, when the forward has already read it.

After https://github.com/karpathy/build-nanogpt/pull/30
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)

model = DDP(nn.Sequential(nn.Embedding(50, 24), nn.GELU(), nn.Linear(24, 50)))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
for _ in range(5):
    optimizer.zero_grad()
    for micro in range(4):
        text = torch.randint(0, 50, (2, 17))
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()) / 4
        model.require_backward_grad_sync = micro == 3
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
dist.destroy_process_group()
