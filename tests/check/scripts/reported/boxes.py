"""Sound: a detector's box losses are divided by the mean number of boxes on a rank. Some images have none.

After https://github.com/facebookresearch/detr/issues/267
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)

model = DDP(nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 5)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(8):
    out = model(torch.randn(2, 6, 12))
    present = torch.rand(2, 6) < (0 if (step, rank) == (3, 1) else 0.4)
    boxes = present.sum().float()
    dist.all_reduce(boxes)
    boxes = (boxes / world).clamp(min=1).item()
    found, wanted = out[present][:, :4].sigmoid(), torch.rand(int(present.sum()), 4)
    losses = {
        "class": F.binary_cross_entropy_with_logits(out[..., 4], present.float(), reduction="none").mean(1).sum(),
        "corner": F.l1_loss(found, wanted, reduction="none").sum(),
        "shape": (1 - F.cosine_similarity(found, wanted)).sum(),
    }
    shown = torch.stack(list(losses.values()))
    with torch.no_grad():
        dist.all_reduce(shown)
    optimizer.zero_grad()
    sum(weight * loss / boxes for weight, loss in zip((1, 5, 2), losses.values())).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
dist.destroy_process_group()
