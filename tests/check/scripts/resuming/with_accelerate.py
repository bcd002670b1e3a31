"""accelerate's save_state: 3 epochs of 6 steps, a save after each, and a resume from the newest in ./checkpoints.

torchrun --nproc-per-node 2 with_accelerate.py [WORD ...]

Sound:  mid-epoch (also saves after step 3, and resumes with skip_first_batches)
Faults: scheduler (it is neither prepared nor registered, so it is not saved)
        shuffle (without set_epoch, the resumed epoch has the order of epoch 0)
        window (as mid-epoch, but saves one batch later, inside an accumulation window)
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS = sys.argv[1:]

accelerator = Accelerator(
    cpu=True, gradient_accumulation_steps=2, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True)
)
torch.manual_seed(0)
data = TensorDataset(torch.randn(96, 8), torch.randn(96, 2))
# With a generator of its own, starting an epoch draws nothing from the one that dropout uses.
loader = DataLoader(data, 4, shuffle=True, generator=torch.Generator())
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 2))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
# A prepared scheduler steps once for each rank, so 18 optimizer steps count as 36.
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 40)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
if "scheduler" not in WORDS:
    scheduler = accelerator.prepare(scheduler)
torch.manual_seed(1 + accelerator.process_index)

done = 0  # batches, which also name the checkpoints
newest = max(Path("checkpoints").glob("*"), default=None)
if newest:
    accelerator.load_state(newest)
    done = int(newest.name)
extra_save = None
if "mid-epoch" in WORDS or "window" in WORDS:
    extra_save = 7 if "window" in WORDS else 6

for epoch in range(done // len(loader), 3):
    if "shuffle" not in WORDS:
        loader.set_epoch(epoch)
    skipped = done % len(loader)
    for x, y in accelerator.skip_first_batches(loader, skipped) if skipped else loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(x), y))
            optimizer.step()
            if accelerator.sync_gradients:
                scheduler.step()
            optimizer.zero_grad()
        done += 1
        if done == extra_save:
            accelerator.save_state(f"checkpoints/{done:03}")
    accelerator.save_state(f"checkpoints/{done:03}")
accelerator.wait_for_everyone()
