"""One small job under any strategy, sound or with one fault: torchrun ... any_strategy.py STRATEGY [FAULT]

STRATEGY: ddp, fsdp1, fsdp2, tp (two ranks, or four with FSDP2 across), zero1, zero2, zero3 (DeepSpeed),
          own (no wrapper: the optimizer reduces the gradients inside its step)
FAULT:    token_mean (each rank divides by its own tokens), unsynced_head (ddp, fsdp1, fsdp2), local_clip (fsdp1),
          no_reduce (own: each rank updates its part of the weights from its own gradient)
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

strategy, fault = [*sys.argv[1:], None][:2]
dist.init_process_group("gloo")
replicas, replica, group = dist.get_world_size(), dist.get_rank(), None
torch.manual_seed(0)
tokens, lengths = torch.randint(32, (96, 12)), torch.randint(1, 13, (96,))
data = TensorDataset(tokens, torch.where(torch.arange(12) < lengths[:, None], tokens.roll(-1, 1), -100))
model = nn.Sequential(
    nn.Embedding(32, 16),
    nn.LayerNorm(16),
    nn.Linear(16, 32),
    nn.GELU(),
    nn.Dropout(0.1),
    nn.Linear(32, 16),
    nn.Linear(16, 32),
)
left_out = list(model[6].parameters()) if fault == "unsynced_head" else []


class TakesTurns(torch.optim.Optimizer):
    """Each weight is updated by one rank, which sends it to the others."""

    @torch.no_grad()
    def step(self):
        for number, weight in enumerate(self.param_groups[0]["params"]):
            total = weight.grad.clone()
            if fault != "no_reduce":
                dist.all_reduce(total)
            if number % replicas == replica:
                weight.sub_(total / replicas, alpha=self.param_groups[0]["lr"])
            dist.broadcast(weight, number % replicas)


if strategy == "ddp":
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["6.weight", "6.bias"] if left_out else [])
    model = DDP(model)
elif strategy == "fsdp1":
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    model = FSDP(model, device_id=torch.device("cpu"), use_orig_params=True, ignored_states=left_out or None)
elif strategy in ("fsdp2", "tp"):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    width = 2 if strategy == "tp" else 1
    mesh = dist.init_device_mesh("cpu", (replicas // width, width), mesh_dim_names=("dp", "tp"))
    replicas, replica, group = mesh["dp"].size(), mesh["dp"].get_local_rank(), mesh["dp"].get_group()
    if strategy == "tp":
        parallelize_module(model, mesh["tp"], {"2": ColwiseParallel(), "5": RowwiseParallel()})
    if replicas > 1:
        fully_shard(model, mesh=mesh["dp"], ignored_params=set(left_out))
if strategy == "own":
    optimizer = TakesTurns(model.parameters(), {"lr": 0.1})
else:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)
if strategy.startswith("zero"):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, with nothing to compile
    zero = {"stage": int(strategy[-1]), "reduce_bucket_size": 10000, "allgather_bucket_size": 10000}
    zero.update(stage3_param_persistence_threshold=0, stage3_prefetch_bucket_size=1000)
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.0, "zero_optimization": zero}
    model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

torch.manual_seed(1 + replica)
for x, y in DataLoader(data, 4, sampler=DistributedSampler(data, replicas, replica)):
    count = (y >= 0).sum()
    if fault != "token_mean":
        dist.all_reduce(count, group=group)
        count = count / replicas
    loss = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum") / count
    if strategy.startswith("zero"):
        model.backward(loss)
        model.step()
        continue
    loss.backward()
    if fault == "local_clip":
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
