"""DDP with reentrant checkpointing fails with "Expected to mark a variable ready only once".

https://github.com/ecmwf/WeatherGenerator/issues/1964
Run: python checkpoint_ready_twice.py [VARIANT]. It starts its own ranks, and needs no GPU.
"""

from __future__ import annotations

import argparse
import contextlib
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
from torch.utils.checkpoint import checkpoint

WORLD_SIZE = 4
NEEDS = ("torch>=1.11",)
VARIANTS = {
    "shared-block": {
        "expect": "crash",
        "why": "A block is checkpointed twice. Each checkpoint runs a backward of its own, and each fires DDP's hooks.",
    },
    "find-unused": {
        "expect": "crash",
        "why": "No block is shared. The search for unused parameters cannot see into the checkpoint, so it marks the "
        "block ready before its hooks do.",
    },
    "non-reentrant": {"expect": "match", "why": "Both triggers, with use_reentrant=False, which has one backward."},
    "static-graph": {
        "expect": "match",
        "why": "The thread's workaround: static_graph counts each parameter's hooks in the first iteration.",
    },
    "static-graph-accumulating": {
        "expect": "crash",
        "bug": "static-graph-accumulation",
        "why": "The same workaround leads into another bug once gradients accumulate under no_sync.",
    },
}
STEPS, MICRO_BATCHES, BATCH = 4, 2, 4


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(8, 16), nn.Linear(16, 2)
        self.block = nn.Sequential(nn.Linear(16, 16), nn.Tanh())

    def forward(self, x: Any, repeats: int, reentrant: bool | None = None) -> Any:
        x = self.stem(x)
        for _ in range(repeats):
            x = self.block(x) if reentrant is None else checkpoint(self.block, x, use_reentrant=reentrant)
        return self.head(x)


def repeats(variant: str) -> int:
    return 1 if variant == "find-unused" else 2


def build(rank: int | None) -> Any:
    torch.manual_seed(0)
    return Net()


def data(device: Any) -> Any:
    """For each step and rank, rows of 8 inputs and 2 targets."""
    generator = torch.Generator().manual_seed(1)
    return torch.randn(STEPS, WORLD_SIZE, MICRO_BATCHES * BATCH, 10, generator=generator).to(device)


def train(model: Any, variant: str, rank: int, device: Any) -> None:
    ddp = DistributedDataParallel(
        model,
        find_unused_parameters=variant in ("find-unused", "non-reentrant"),
        static_graph=variant.startswith("static-graph"),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if hasattr(getattr(torch, "amp", None), "GradScaler"):
        scaler = torch.amp.GradScaler(device.type)
    else:  # before torch 2.3 there is none for the CPU
        scaler = torch.cuda.amp.GradScaler(enabled=device.type == "cuda")
    accumulate = MICRO_BATCHES if variant == "static-graph-accumulating" else 1
    for step in data(device):
        optimizer.zero_grad()
        for count, rows in enumerate(step[rank].chunk(accumulate), start=1):
            with contextlib.nullcontext() if count == accumulate else ddp.no_sync():
                output = ddp(rows[:, :8], repeats(variant), reentrant=variant != "non-reentrant")
                scaler.scale(mse_loss(output, rows[:, 8:]) / accumulate).backward()
        scaler.step(optimizer)
        scaler.update()


def reference(model: Any, variant: str, device: Any) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in data(device).flatten(1, 2):
        optimizer.zero_grad()
        mse_loss(model(rows[:, :8], repeats(variant)), rows[:, 8:]).backward()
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
