"""Faulty: only rank 0 hears a request to stop, and a barrier does not pass it on.

After https://github.com/talmolab/sleap-nn/pull/471
"""

import lightning as L
import torch
from torch.utils.data import DataLoader


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 8)

    def training_step(self, batch, index):
        return (self.net(batch) - batch).abs().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class StopOnRequest(L.Callback):
    def on_train_batch_end(self, trainer, task, outputs, batch, index):
        if trainer.is_global_zero and trainer.global_step == 4:
            trainer.should_stop = True
        trainer.strategy.barrier()


L.seed_everything(1)
trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=StopOnRequest())
trainer.fit(Task(), DataLoader(torch.randn(80, 8), batch_size=4))
