"""A small GAN in Lightning."""

import os
from datetime import timedelta

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

DEVICES = int(os.environ.get("DEVICES", 2))


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.gen = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
        self.disc = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
        self.automatic_optimization = False

    def update(self, opt, loss_fn):
        self.toggle_optimizer(opt)
        opt.zero_grad()
        self.manual_backward(loss_fn())
        opt.step()
        self.untoggle_optimizer(opt)

    def training_step(self, batch, batch_idx):
        noise, real = batch
        opt_g, opt_d = self.optimizers()
        self.update(opt_g, lambda: F.softplus(-self.disc(self.gen(noise))).mean())
        self.update(
            opt_d, lambda: (F.softplus(-self.disc(real)) + F.softplus(self.disc(self.gen(noise).detach()))).mean()
        )

    def configure_optimizers(self):
        return [torch.optim.SGD(m.parameters(), lr=0.1) for m in (self.gen, self.disc)]

    def train_dataloader(self):
        g = torch.Generator().manual_seed(1)
        data = TensorDataset(torch.randn(32, 8, generator=g), torch.randn(32, 2, generator=g))
        sampler = DistributedSampler(data, num_replicas=DEVICES, rank=self.global_rank, shuffle=False)
        return DataLoader(data, batch_size=8 // DEVICES, sampler=sampler)


if __name__ == "__main__":
    L.seed_everything(0)
    strategy = DDPStrategy(timeout=timedelta(seconds=60)) if DEVICES > 1 else "auto"
    trainer = L.Trainer(
        accelerator="cpu",
        devices=DEVICES,
        strategy=strategy,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Task())
