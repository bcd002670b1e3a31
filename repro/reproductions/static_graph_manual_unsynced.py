"""Before Lightning 2.6, manual optimization with static_graph=True never syncs gradients, and raises nothing.

https://github.com/Lightning-AI/pytorch-lightning/issues/18086
Run: python static_graph_manual_unsynced.py [VARIANT]. It starts its own ranks, and needs no GPU.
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
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

try:
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment
except ImportError:
    import pytorch_lightning as pl
    from pytorch_lightning.plugins.environments import LightningEnvironment

WORLD_SIZE = 2
NEEDS = ("torch>=1.11", "lightning>=1.6")
VARIANTS = {
    "report": {
        "expect": "mismatch",
        "why": "manual_backward runs before DDP adds the node that starts the first all-reduce. Lightning 2.6 starts "
        "it itself.",
    },
    "automatic": {"expect": "match", "why": "An automatic backward runs after DDP's forward, and through that node."},
    "no-static-graph": {"expect": "match", "why": "Without static_graph, the parameters' own hooks all-reduce."},
}
STEPS, BATCH = 4, 4


def build(rank: int | None) -> Any:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))


def data(device: Any) -> tuple[Any, Any]:
    rows = torch.randn(STEPS * BATCH * WORLD_SIZE, 10, generator=torch.Generator().manual_seed(1)).to(device)
    return rows[:, :8], rows[:, 8:]


class Task(pl.LightningModule):
    def __init__(self, model: Any, automatic: bool) -> None:
        super().__init__()
        self.model = model
        self.automatic_optimization = automatic

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        loss = mse_loss(self.model(batch[0]), batch[1])
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        return None

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(model: Any, variant: str, rank: int, device: Any) -> None:
    dataset = TensorDataset(*data(device))
    loader = DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset, shuffle=False))
    ranks = {"parallel_devices": [device] * WORLD_SIZE, "cluster_environment": LightningEnvironment()}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    # Lightning 1 searches for unused parameters unless it is told not to.
    strategy = pl.strategies.DDPStrategy(
        static_graph=variant != "no-static-graph", find_unused_parameters=False, **ranks
    )
    pl.Trainer(strategy=strategy, max_epochs=1, **quiet).fit(Task(model, variant == "automatic"), loader)


def reference(model: Any, variant: str, device: Any) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in zip(*(column.chunk(STEPS) for column in data(device))):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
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
