"""A GAN under Lightning's DDP crashes without find_unused_parameters, and is told to drop the flag with it.

https://github.com/Lightning-AI/pytorch-lightning/issues/19238
Run: python multi_optimizer_unused_parameters.py [VARIANT]. It starts its own ranks, and needs no GPU.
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
from torch.nn.functional import mse_loss, softplus
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

try:
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment
except ImportError:
    import pytorch_lightning as pl
    from pytorch_lightning.plugins.environments import LightningEnvironment

WORLD_SIZE = 2
NEEDS = ("torch>=1.11", "lightning>=1.6")
WARNING = "did not find any unused parameters"
VARIANTS = {
    "detach": {"expect": "crash", "why": "The discriminator's backward stops at .detach(), short of the generator."},
    "toggle": {"expect": "crash", "why": "toggle_optimizer freezes the other network in each backward."},
    "two-losses": {
        "expect": "crash",
        "why": "One forward and two backwards with retain_graph, of which the first reaches only the generator.",
    },
    "find-unused": {
        "expect": "match",
        "warns": True,
        "why": "find_unused_parameters=True is right. But the generator's backward reaches every parameter, so torch "
        "advises turning the flag off.",
    },
}
STEPS, BATCH = 3, 4


def build(rank: int | None) -> Any:
    torch.manual_seed(0)
    model = nn.Module()
    model.generator = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 6))
    model.discriminator = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
    return model


def data(device: Any) -> tuple[Any, Any]:
    """Noise, and real samples."""
    rows = torch.randn(STEPS * BATCH * WORLD_SIZE, 10, generator=torch.Generator().manual_seed(1)).to(device)
    return rows[:, :4], rows[:, 4:] + 1


def discriminator_loss(model: Any, fake: Any, real: Any) -> Any:
    return (softplus(model.discriminator(fake)) + softplus(-model.discriminator(real))).mean()


def generator_loss(model: Any, fake: Any) -> Any:
    return softplus(-model.discriminator(fake)).mean()


class Gan(pl.LightningModule):
    def __init__(self, model: Any, variant: str) -> None:
        super().__init__()
        self.model, self.variant = model, variant
        self.automatic_optimization = False

    def configure_optimizers(self) -> Any:
        return [torch.optim.SGD(net.parameters(), lr=0.1) for net in (self.model.discriminator, self.model.generator)]

    def training_step(self, batch: Any, batch_idx: int) -> None:
        (noise, real), model = batch, self.model
        for_discriminator, for_generator = self.optimizers()
        if self.variant == "two-losses":
            self.zero_grad()
            fake = model.generator(noise)
            self.manual_backward(mse_loss(fake, real), retain_graph=True)
            self.manual_backward(discriminator_loss(model, fake, real))
            for_discriminator.step()
            for_generator.step()
        elif self.variant == "toggle":
            self.toggle(for_discriminator, 0)
            self.update(for_discriminator, discriminator_loss(model, model.generator(noise), real))
            self.untoggle_optimizer(0 if pl.__version__.startswith("1.") else for_discriminator)
            self.toggle(for_generator, 1)
            self.update(for_generator, generator_loss(model, model.generator(noise)))
            self.untoggle_optimizer(1 if pl.__version__.startswith("1.") else for_generator)
        else:
            fake = model.generator(noise)
            self.update(for_discriminator, discriminator_loss(model, fake.detach(), real))
            self.update(for_generator, generator_loss(model, fake))

    def toggle(self, optimizer: Any, index: int) -> None:
        self.toggle_optimizer(*((optimizer, index) if pl.__version__.startswith("1.") else (optimizer,)))

    def update(self, optimizer: Any, loss: Any) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()


def train(model: Any, variant: str, rank: int, device: Any) -> None:
    dataset = TensorDataset(*data(device))
    loader = DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset, shuffle=False))
    ranks = {"parallel_devices": [device] * WORLD_SIZE, "cluster_environment": LightningEnvironment()}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    strategy = pl.strategies.DDPStrategy(find_unused_parameters=variant == "find-unused", **ranks)
    pl.Trainer(strategy=strategy, max_epochs=1, **quiet).fit(Gan(model, variant), loader)


def reference(model: Any, variant: str, device: Any) -> None:
    first, second = (torch.optim.SGD(net.parameters(), lr=0.1) for net in (model.discriminator, model.generator))
    for noise, real in zip(*(column.chunk(STEPS) for column in data(device))):
        model.zero_grad()
        fake = model.generator(noise)
        reconstruction = mse_loss(fake, real) if variant == "two-losses" else 0
        (discriminator_loss(model, fake, real) + reconstruction).backward()
        first.step()
        if variant != "two-losses":
            model.zero_grad()
            generator_loss(model, model.generator(noise)).backward()
        second.step()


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
