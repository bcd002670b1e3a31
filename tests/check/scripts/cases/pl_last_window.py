"""Lightning with accumulation; the epoch is not a whole number of windows."""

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
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self.net(batch[0]), batch[1])
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        g = torch.Generator().manual_seed(1)
        data = TensorDataset(torch.randn(72, 8, generator=g), torch.randn(72, 2, generator=g))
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
        accumulate_grad_batches=4,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Task())
