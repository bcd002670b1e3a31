"""DDP fails with "Expected to have finished reduction" when a parameter takes no part in the loss.

https://github.com/pytorch/pytorch/issues/42793
Run: python unused_parameters.py [VARIANT]. It starts its own ranks, and needs no GPU.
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
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WORLD_SIZE = 2
NEEDS = ("torch>=1.11",)
VARIANTS = {
    "torch": {"expect": "crash", "why": "No rank calls the extra layer, so its bucket is never all-reduced."},
    "lightning": {
        "expect": "crash",
        "why": "The same under Lightning's Trainer, which rewords the error.",
        "needs": ("lightning>=2",),
    },
    "one-rank": {
        "expect": "crash",
        "why": "Only rank 1 skips the layer. It raises at its next forward, while rank 0 waits in the all-reduce.",
    },
}
STEPS, BATCH = 4, 4


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.extra, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 2)

    def forward(self, x: Any, use_extra: bool = False) -> Any:
        x = self.stem(x).tanh()
        return self.head(self.extra(x) if use_extra else x)


def build(rank: int | None) -> Any:
    torch.manual_seed(0)
    return Net()


def data(device: Any) -> tuple[Any, Any]:
    rows = torch.randn(STEPS * BATCH * WORLD_SIZE, 10, generator=torch.Generator().manual_seed(1)).to(device)
    return rows[:, :8], rows[:, 8:]


def train(model: Any, variant: str, rank: int, device: Any) -> None:
    dataset = TensorDataset(*data(device))
    loader = DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset, shuffle=False))
    if variant == "lightning":
        return train_with_lightning(model, loader, device)
    ddp = DistributedDataParallel(model, device_ids=[device] if device.type == "cuda" else None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in loader:
        optimizer.zero_grad()
        mse_loss(ddp(x, use_extra=variant == "one-rank" and rank == 0), y).backward()
        optimizer.step()


def train_with_lightning(model: Any, loader: Any, device: Any) -> None:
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
    pl.Trainer(strategy=pl.strategies.DDPStrategy(**ranks), max_epochs=1, barebones=True).fit(Task(), loader)


def reference(model: Any, variant: str, device: Any) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in zip(*(column.chunk(STEPS) for column in data(device))):
        optimizer.zero_grad()
        # The sampler deals the rows in turn, so rank 0's are every WORLD_SIZE-th.
        outputs = [model(row, use_extra=variant == "one-rank" and i % WORLD_SIZE == 0) for i, row in enumerate(x)]
        mse_loss(torch.stack(outputs), y).backward()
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
