"""FSDP1 with a head of one output, saved with torch.distributed.checkpoint: one_output.py [planner]"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

dist.init_process_group("gloo")
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
model = FSDP(net, device_id=torch.device("cpu"), use_orig_params=True)
optimizer = torch.optim.AdamW(model.parameters())


def current(steps):
    return dict(zip(("model", "optimizer", "steps"), (*get_state_dict(model, optimizer), steps), strict=True))


state = {"steps": 0}  # stays among the script's variables, with its ShardedTensors
if Path("checkpoint").exists():
    state = current(0)
    planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors="planner" not in sys.argv)
    dcp.load(state, checkpoint_id="checkpoint", planner=planner)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
for step in range(state["steps"], 12):
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 3:
        dcp.save(current(step + 1), checkpoint_id="checkpoint")
dist.barrier()
dist.destroy_process_group()
