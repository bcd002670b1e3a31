"""Lightning's DDP: 3 epochs of 6 steps, a save after each, and a resume from the newest in ./checkpoints.

torchrun --nproc-per-node 2 with_lightning.py [WORD ...]

Sound:  async (AsyncCheckpointIO), by-steps (saves every 6 steps, which is after each epoch's last batch)
        mid-epoch (also saves after step 3, with a loader that keeps its place)
Faults: average (the moving average's callback has no state_dict)
        workers (with a DataLoader worker, the resumed epoch has the order of epoch 0)
        stateful (as by-steps, with torchdata's StatefulDataLoader, unshuffled: the resumed epoch is empty)
        window (as mid-epoch, but saves one batch later, inside an accumulation window)

There is no dropout, because Lightning does not save random state.
"""

import copy
import sys
from itertools import islice
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WORDS = sys.argv[1:]
MID_EPOCH = "mid-epoch" in WORDS or "window" in WORDS


class ResumableLoader(DataLoader):
    """Lightning starts a plain DataLoader again from its first batch, even in the middle of an epoch."""

    position = 0

    def __iter__(self):
        for batch in islice(super().__iter__(), self.position, None):
            self.position = (self.position + 1) % len(self)
            yield batch

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 2))

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, outputs, batch, index):
        if MID_EPOCH and self.current_epoch == 0 and index == (6 if "window" in WORDS else 5):
            self.trainer.save_checkpoint(f"checkpoints/step={self.global_step:03}.ckpt")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 20)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self):
        if "stateful" in WORDS:
            from torchdata.stateful_dataloader import StatefulDataLoader

            return StatefulDataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))
        loader = ResumableLoader if MID_EPOCH else DataLoader
        return loader(data, 4, sampler=DistributedSampler(data), num_workers=int("workers" in WORDS))


class Average(L.Callback):
    def __init__(self, net):
        self.average = copy.deepcopy(net).requires_grad_(False)

    def on_train_batch_end(self, trainer, task, outputs, batch, index):
        if (index + 1) % trainer.accumulate_grad_batches == 0:
            for average, weight in zip(self.average.parameters(), task.net.parameters()):
                average.lerp_(weight.detach(), 0.1)


class SavedAverage(Average):
    def state_dict(self):
        return self.average.state_dict()

    def load_state_dict(self, state):
        self.average.load_state_dict(state)


torch.manual_seed(0)
data, task = TensorDataset(torch.randn(96, 8), torch.randn(96, 2)), Task()
average = Average(task.net) if "average" in WORDS else SavedAverage(task.net)
interval = 6 if "by-steps" in WORDS or "stateful" in WORDS else None
trainer = L.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=3,
    accumulate_grad_batches=2,
    callbacks=[average, ModelCheckpoint("checkpoints", "{step:03}", save_top_k=-1, every_n_train_steps=interval)],
    plugins=[AsyncCheckpointIO()] if "async" in WORDS else None,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(task, ckpt_path=max(Path("checkpoints").glob("*.ckpt"), default=None))
