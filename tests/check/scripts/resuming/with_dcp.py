"""FSDP2 with torch.distributed.checkpoint: 18 steps, a save every 6, and a resume from the newest in ./checkpoints.

torchrun --nproc-per-node 2 with_dcp.py [WORD ...]

Sound:  async (dcp.async_save), fsdp1; but not both, as async_save raises on FSDP1's sharded tensors
Faults: optimizer (loads into a fresh optimizer's state_dict, which is empty, so no moment is read)
        partial (a layer is first used at step 8, and allow_partial_load leaves it with Adam's count at 1)
        early-save (also saves at step 0, where get_state_dict takes a hidden optimizer step)
        broadcast (only rank 0 passes a state to set_state_dict, so the resume hangs)
        empty-shard (FSDP1 with a one-output head, so the load raises)
"""

import sys
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WORDS = sys.argv[1:]
OUTPUTS = 1 if "empty-shard" in WORDS else 2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.1))
        self.adapter, self.head = nn.Linear(16, 16), nn.Linear(16, OUTPUTS)

    def forward(self, x, adapt):
        hidden = self.body(x)
        return self.head(hidden + self.adapter(hidden) if adapt else hidden)


def training_state(step):
    if "optimizer" in WORDS:
        weights, moments = model.state_dict(), optimizer.state_dict()
    else:
        weights, moments = get_state_dict(model, optimizer)
    progress = {"step": step, "scheduler": scheduler.state_dict(), f"random{rank}": torch.get_rng_state()}
    return {"model": weights, "optimizer": moments, **progress}


def save(step):
    state, folder = training_state(step), f"checkpoints/{step:03}"
    if "async" in WORDS:
        finish_saving()
        pending.append(dcp.async_save(state, checkpoint_id=folder, process_group=saving_group))
    else:
        dcp.save(state, checkpoint_id=folder)


def finish_saving():
    if pending:
        pending.pop().result()


def load(folder):
    state = training_state(0)
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load="partial" in WORDS))
    if "optimizer" in WORDS:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    elif "broadcast" in WORDS:
        full = {"model": {}, "optimizer": {}}
        if rank == 0:
            dcp_to_torch_save(folder, "full.pt")
            full = torch.load("full.pt")
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_state_dict(
            model, optimizer, model_state_dict=full["model"], optim_state_dict=full["optimizer"], options=options
        )
    else:
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    scheduler.load_state_dict(state["scheduler"])
    torch.set_rng_state(state[f"random{rank}"])
    return state["step"]


dist.init_process_group("gloo")
rank, pending = dist.get_rank(), []
# The saving thread's collectives must not interleave with those of training.
saving_group = dist.new_group(backend="gloo") if "async" in WORDS else None
torch.manual_seed(0)
data = TensorDataset(torch.randn(72, 8), torch.randn(72, OUTPUTS))
# With a generator of its own, starting an epoch draws nothing from the one that dropout uses.
loader = DataLoader(data, 4, sampler=DistributedSampler(data), generator=torch.Generator())
if "fsdp1" in WORDS or "empty-shard" in WORDS:
    model = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"), use_orig_params=True)
else:
    model = fully_shard(Net(), mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 20)
torch.manual_seed(1 + rank)

complete = sorted(Path("checkpoints").glob("*/.metadata"))  # this file is written last
step = load(complete[-1].parent) if complete else 0
if "early-save" in WORDS and not complete:
    save(0)
for epoch in range(step // len(loader), 2):
    loader.sampler.set_epoch(epoch)
    for x, y in islice(loader, step % len(loader), None):
        step += 1
        nn.functional.mse_loss(model(x, adapt="partial" not in WORDS or step >= 8), y).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % 6 == 0:
            save(step)
finish_saving()
dist.barrier()
