"""After Join with uneven inputs, the ranks' optimizers, schedulers and GradScalers differ, and so does the next epoch.

https://github.com/pytorch/pytorch/issues/90057
Run: python join_optimizer_state.py [VARIANT]. It starts its own ranks, and needs no GPU.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

WORLD_SIZE = 2
NEEDS = ("torch>=1.11",)
VARIANTS = {
    "scaler": {
        "expect": "mismatch",
        "why": "Only the rank with more batches has raised its loss scale, so the ranks unscale one sum differently.",
        "needs": ("torch>=2.3",),  # for a GradScaler on the CPU
    },
    "adam": {"expect": "mismatch", "why": "The rank with fewer batches has older moments and a lower step count."},
    "scheduler": {"expect": "mismatch", "why": "The rank with fewer batches has decayed its learning rate less."},
    "plain-sgd": {"expect": "match", "why": "The weights are all the state there is, and Join copies those."},
}
EPOCHS = (range(5), range(5, 8))  # the steps of each
MISSED_STEPS = (2, 3, 4)  # rank 1 has no batch for these
BATCH = 4


def build(rank: int | None) -> Any:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))


def loss_of(model: Any, step: int, rank: int, device: Any) -> Any:
    rows = torch.randn(BATCH, 10, generator=torch.Generator().manual_seed(WORLD_SIZE * step + rank)).to(device)
    return mse_loss(model(rows[:, :8]), rows[:, 8:])


def ranks_at(step: int) -> list[int]:
    return [0] if step in MISSED_STEPS else [0, 1]


def updater(model: Any, variant: str, device: Any) -> Any:
    """A function that takes one optimizer step on a loss."""
    optimizer = (torch.optim.Adam if variant == "adam" else torch.optim.SGD)(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5 if variant == "scheduler" else 1.0)
    scaler = torch.amp.GradScaler(device.type, init_scale=4.0, growth_interval=4) if variant == "scaler" else None

    def update(loss: Any) -> None:
        optimizer.zero_grad()
        if scaler:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()
        scheduler.step()

    return update


def train(model: Any, variant: str, rank: int, device: Any) -> None:
    ddp, update = DistributedDataParallel(model), updater(model, variant, device)
    for steps in EPOCHS:
        with ddp.join():
            for step in steps:
                if rank in ranks_at(step):
                    update(loss_of(ddp, step, rank, device))


def reference(model: Any, variant: str, device: Any) -> None:
    update = updater(model, variant, device)
    for steps in EPOCHS:
        for step in steps:
            update(sum(loss_of(model, step, rank, device) for rank in ranks_at(step)) / WORLD_SIZE)


def worker(rank: int, variant: str, store: str) -> None:
    on_gpus = torch.cuda.device_count() >= WORLD_SIZE
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo", f"file://{store}", rank=rank, world_size=WORLD_SIZE)
    model, single = build(rank).to(device), build(None).to(device)
    train(model, variant, rank, device)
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
