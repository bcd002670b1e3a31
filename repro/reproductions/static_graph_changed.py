"""DDP with static_graph=True fails with "Your training graph has changed" when a branch is taken only at times.

https://github.com/pytorch/pytorch/pull/55248
Run: python static_graph_changed.py [VARIANT]. It starts its own ranks, and needs no GPU.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import traceback
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

WORLD_SIZE = 2
NEEDS = ("torch>=1.11",)
VARIANTS = {
    "layer-joins": {"expect": "crash", "why": "A layer that the first step skipped is used, and its hook raises."},
    "layer-leaves": {
        "expect": "crash",
        "why": "A layer that the first step used is skipped. That step goes unsynced, and the next forward raises.",
    },
}
STEPS, BATCH = 4, 4


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.extra, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 2)

    def forward(self, x: Any, step: int, variant: str) -> Any:
        x = self.stem(x).tanh()
        return self.head(self.extra(x) if (step >= 2) == (variant == "layer-joins") else x)


def build(rank: int | None) -> Any:
    torch.manual_seed(0)
    return Net()


def data(device: Any) -> Any:
    """For each step and rank, rows of 8 inputs and 2 targets."""
    return torch.randn(STEPS, WORLD_SIZE, BATCH, 10, generator=torch.Generator().manual_seed(1)).to(device)


def train(model: Any, variant: str, rank: int, device: Any) -> None:
    ddp = DistributedDataParallel(model, static_graph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, rows in enumerate(data(device)[:, rank]):
        optimizer.zero_grad(set_to_none=True)
        mse_loss(ddp(rows[:, :8], step, variant), rows[:, 8:]).backward()
        optimizer.step()


def reference(model: Any, variant: str, device: Any) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, rows in enumerate(data(device).flatten(1, 2)):
        optimizer.zero_grad(set_to_none=True)
        mse_loss(model(rows[:, :8], step, variant), rows[:, 8:]).backward()
        optimizer.step()


def worker(rank: int, variant: str, store: str) -> None:
    on_gpus = torch.cuda.device_count() >= WORLD_SIZE
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo", f"file://{store}", rank=rank, world_size=WORLD_SIZE)
    model, single = build(rank).to(device), build(None).to(device)
    try:
        train(model, variant, rank, device)
    except Exception:
        traceback.print_exc()  # spawn may report only a peer's lost connection
        raise
    reference(single, variant, device)
    wanted = single.state_dict()
    gap = sum(float((w.cpu() - wanted[name].cpu()).abs().max()) for name, w in model.state_dict().items())
    print(f"rank {rank}: {'match' if gap < 1e-5 else 'mismatch'}, weights are {gap:.1e} from one device", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(0 if gap < 1e-5 else 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", nargs="?", choices=VARIANTS, default=next(iter(VARIANTS)))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (parser.parse_args().variant, f"{folder}/store"), WORLD_SIZE)
