"""What the smoke test gives to check: torchrun --nproc-per-node 2 train.py nccl|gloo sound|bypass"""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

backend, habit = sys.argv[1:]
rank, device = int(os.environ["RANK"]), torch.device("cpu")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
if backend == "nccl":
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    if torch.cuda.device_count() == 1:  # NCCL lets ranks share a GPU only if they look like separate hosts
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket", NCCL_MULTI_RANK_GPU_ENABLE="1")
dist.init_process_group(backend)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 32), nn.Linear(32, 2)
        self.block = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Dropout(0.1))

    def forward(self, x):
        return self.head(checkpoint(self.block, self.stem(x), use_reentrant=True))


torch.manual_seed(0)
data = TensorDataset(torch.randn(512, 8), torch.randn(512, 2))
model = nn.parallel.DistributedDataParallel(Net().to(device))
torch.manual_seed(1 + rank)
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler(device.type, init_scale=1024)
forward = model.module if habit == "bypass" else model
for count, (x, y) in enumerate(DataLoader(data, 4, sampler=DistributedSampler(data)), start=1):
    with model.no_sync() if count % 2 else contextlib.nullcontext():
        with torch.autocast(device.type, torch.float16):
            loss = nn.functional.mse_loss(forward(x.to(device)).float(), y.to(device))
        scaler.scale(loss / 2).backward()
    if count % 2 == 0:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
dist.destroy_process_group()
