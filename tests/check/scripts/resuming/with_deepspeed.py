"""DeepSpeed's save_checkpoint: 18 steps, a save every 6, and a resume from the newest in ./checkpoints.

torchrun --nproc-per-node 2 with_deepspeed.py [WORD ...]

Sound:  zero2 (the default), zero3
Faults: optimizer (load_optimizer_states=False), scheduler (load_lr_scheduler_states=False)

There is no dropout, because DeepSpeed does not save random state.
"""

import os
import sys
from itertools import islice
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WORDS = sys.argv[1:]
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 0.0,
    "zero_optimization": {
        "stage": 3 if "zero3" in WORDS else 2,
        "reduce_bucket_size": 10000,
        "allgather_bucket_size": 10000,
        "stage3_param_persistence_threshold": 0,
        "stage3_prefetch_bucket_size": 1000,
    },
}

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, with nothing to compile
dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(torch.randn(72, 8), torch.randn(72, 2))
loader = DataLoader(data, 4, sampler=DistributedSampler(data))
model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 2))
groups = [
    {"params": [weight for weight in model.parameters() if weight.ndim > 1], "weight_decay": 0.1},
    {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, 1e-2, foreach=False)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 20)
engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=CONFIG)[0]

if Path("checkpoints/latest").exists():
    engine.load_checkpoint(
        "checkpoints",
        load_optimizer_states="optimizer" not in WORDS,
        load_lr_scheduler_states="scheduler" not in WORDS,
    )
for epoch in range(engine.global_steps // len(loader), 2):
    loader.sampler.set_epoch(epoch)
    for x, y in islice(loader, engine.global_steps % len(loader), None):
        engine.backward(nn.functional.mse_loss(engine(x), y))
        engine.step()
        if engine.global_steps % 6 == 0:
            engine.save_checkpoint("checkpoints")
dist.barrier()
