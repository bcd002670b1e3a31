"""DDP with static_graph=True crashes when gradients accumulate under no_sync.

https://github.com/Lightning-AI/pytorch-lightning/issues/19354
Run: python static_graph_accumulation.py [VARIANT]. It starts its own ranks, and needs no GPU.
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
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WORLD_SIZE = 2
NEEDS = ("torch>=1.11",)
VARIANTS = {
    "report": {
        "expect": "crash",
        "why": "Backward runs on an autograd worker thread, as on a GPU. Before torch 2.2 that turns the reducer's "
        "assert into the report's SystemError.",
    },
    "main-thread": {"expect": "crash", "why": "A plain backward on CPU shows the assert itself on every release."},
    "lightning": {
        "expect": "crash",
        "why": "The Trainer accumulates under no_sync, so the report's two settings are enough.",
        "needs": ("lightning>=2",),
    },
    "no-static-graph": {"expect": "match", "why": "Without static_graph no first iteration all-reduces by itself."},
    "no-accumulation": {"expect": "match", "why": "Without accumulation no backward runs under no_sync."},
    "batch-size-3": {
        "expect": "crash",
        "on": "torch>=2.1",
        "why": "Up to torch 2.0.1 the third micro-batch is the one that fails, and 9 rows in threes make it the "
        "epoch's last, which syncs. From 2.1 the first one fails, so this no longer helps.",
    },
}
EPOCHS = 2
ROWS = 9  # for each rank


def settings(variant: str) -> tuple[int, int]:
    """The batch size, and the micro-batches in a step."""
    return 3 if variant == "batch-size-3" else 2, 1 if variant == "no-accumulation" else 2


def build(rank: int | None) -> Any:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))


def data(device: Any) -> tuple[Any, Any]:
    rows = torch.randn(ROWS * WORLD_SIZE, 10, generator=torch.Generator().manual_seed(1)).to(device)
    return rows[:, :8], rows[:, 8:]


def backward_on_a_worker_thread(loss: Any, depth: int = 61) -> None:
    """The autograd engine hands a backward to its thread pool once it is nested more than 60 deep."""

    class Nested(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, value: Any) -> Any:
            return value.clone()

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            with torch.enable_grad():
                backward_on_a_worker_thread(loss, depth - 1)
            return gradient

    (Nested.apply(torch.zeros((), requires_grad=True)) if depth and not loss.is_cuda else loss).backward()


def train(model: Any, variant: str, rank: int, device: Any) -> None:
    batch_size, accumulate = settings(variant)
    dataset = TensorDataset(*data(device))
    loader = DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset, shuffle=False))
    if variant == "lightning":
        return train_with_lightning(model, loader, accumulate, device)
    ddp = DistributedDataParallel(model, static_graph=variant != "no-static-graph")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(EPOCHS):
        for count, (x, y) in enumerate(loader, start=1):
            steps = count % accumulate == 0 or count == len(loader)
            with contextlib.nullcontext() if steps else ddp.no_sync():
                loss = mse_loss(ddp(x), y) / accumulate
                if variant == "main-thread":
                    loss.backward()
                else:
                    backward_on_a_worker_thread(loss)
            if steps:
                optimizer.step()
                optimizer.zero_grad()


def train_with_lightning(model: Any, loader: Any, accumulate: int, device: Any) -> None:
    try:
        import lightning.pytorch as pl
        from lightning.pytorch.plugins.environments import LightningEnvironment
    except ImportError:
        import pytorch_lightning as pl
        from pytorch_lightning.plugins.environments import LightningEnvironment

    class Task(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any, batch_idx: int) -> Any:
            return mse_loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    ranks = {"parallel_devices": [device] * WORLD_SIZE, "cluster_environment": LightningEnvironment()}
    strategy = pl.strategies.DDPStrategy(static_graph=True, **ranks)
    trainer = pl.Trainer(strategy=strategy, accumulate_grad_batches=accumulate, max_epochs=EPOCHS, barebones=True)
    trainer.fit(Task(), loader)


def reference(model: Any, variant: str, device: Any) -> None:
    batch_size, accumulate = settings(variant)
    batches = list(zip(*(column.split(batch_size * WORLD_SIZE) for column in data(device))))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for start in list(range(0, len(batches), accumulate)) * EPOCHS:
        optimizer.zero_grad()
        losses = [mse_loss(model(x), y) for x, y in batches[start : start + accumulate]]
        (torch.stack(losses).sum() / accumulate).backward()
        optimizer.step()


def worker(rank: int, variant: str, store: str) -> None:
    on_gpus = torch.cuda.device_count() >= WORLD_SIZE
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    os.environ["LOCAL_RANK"] = str(rank)  # tells Lightning that the ranks exist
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
