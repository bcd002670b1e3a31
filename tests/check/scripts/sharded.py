"""Training under FSDP2 and the strategies near it, sound or with one fault.

python sharded.py CASE
"""

import contextlib
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
case = sys.argv[1]
torch.manual_seed(0)


class Net(nn.Module):
    """Its tensors are of each size that is sketched differently, and the head leaves a rank an empty shard."""

    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(8, 94), nn.GELU(), nn.Linear(94, 67), nn.Dropout(0.1))
        self.experts = nn.ModuleList(nn.Linear(67, 8) for _ in range(2))
        self.head = nn.Linear(8, 1)

    def forward(self, x, experts=(0, 1)):
        hidden = checkpoint(self.block, x, use_reentrant=False)
        return self.head(sum(self.experts[index](hidden) for index in experts))


def shard(mesh=None, units=lambda net: [net.block], **options):
    net, mesh = Net(), mesh or init_device_mesh("cpu", (world,))
    for unit in (*units(net), net):
        fully_shard(unit, mesh=mesh, **options)
    return net


def replicated():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def train(model, syncing=lambda last: None, finish=clip, experts=lambda last: (0, 1), seed=rank, rate=0.01):
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    torch.manual_seed(1 + seed)
    for _ in range(4):
        for last in (False, True):
            syncing(last)
            loss = F.mse_loss(model(torch.randn(4, 8), experts(last)).float(), torch.randn(4, 1))
            (loss / 2).backward()
        finish(model)
        optimizer.step()
        optimizer.zero_grad()


def everyday():
    model = shard()
    train(model, model.set_requires_gradient_sync)


def mixed_precision():
    def across(parameter):
        return Shard(1) if parameter.dim() == 2 and parameter.shape[1] % world == 0 else None

    model = shard(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32), shard_placement_fn=across)
    train(model, model.set_requires_gradient_sync)


def hybrid():
    model = shard(replicated())
    train(model, model.set_requires_all_reduce)


def hybrid_skipped_unit():
    model = shard(replicated(), units=lambda net: [net.block, *net.experts])
    train(model, model.set_requires_all_reduce, experts=lambda last: (0,) if last else (0, 1))


def local_clip():
    def by_own_norm(model):
        shards = [parameter.grad.to_local() for parameter in model.parameters()]
        norm = torch.cat([gradient.flatten() for gradient in shards]).norm()
        for gradient in shards:
            gradient.mul_((0.1 / norm).clamp(max=1))

    train(shard(), finish=by_own_norm)


def same_data():
    train(shard(), seed=0)


def synced_too_early():
    model = shard()
    train(model, lambda last: model.set_requires_gradient_sync(not last))


def rank_branch():
    train(shard(), experts=lambda last: (rank,), finish=lambda model: None)


def unit_on_one_rank():
    train(shard(units=lambda net: [net.block, *net.experts]), experts=lambda last: (0, 1) if rank else (0,))


def unused_zeros():
    model = shard()
    model.set_reduce_scatter_unused_params(True)
    train(model, experts=lambda last: (0,))


def first_fsdp_same_data():
    model = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"), use_orig_params=True)
    train(model, finish=lambda model: None, seed=0)


def tensor_parallel():
    """The two ranks of each tensor-parallel group have the same samples, as they must."""
    mesh, net = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), Net()
    parallelize_module(net.block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    train(fully_shard(net, mesh=mesh["dp"]), finish=lambda model: None, seed=mesh["dp"].get_local_rank())


def uneven(model, synced_twice=False, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(1 + rank)
    with model.join(**options):
        for _ in range(4 - 2 * rank):
            for last in (False, True):
                with contextlib.nullcontext() if last or synced_twice else model.no_sync():
                    (model(torch.randn(4, 8)).pow(2).mean() / 2).backward()
            optimizer.step()
            optimizer.zero_grad()


def skipped_bucket():
    skipping = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True, "bucket_cap_mb": 1e-6}
    train(DDP(Net(), gradient_as_bucket_view=True, **skipping), experts=lambda last: (0,) if last else (0, 1))


def joined():
    uneven(DDP(Net()), divide_by_initial_world_size=False)


def joined_synced_twice():
    uneven(DDP(Net()), synced_twice=True)


globals()[case]()
dist.barrier()
dist.destroy_process_group()
