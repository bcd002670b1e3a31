"""Runs in a rank, on any stack: builds the owners of torch's private names, and looks for the names on them."""

import functools
import importlib
import importlib.util
import inspect
import traceback

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

KEPT = []  # torch can deadlock when a wrapper is freed straight after its last collective


def tensor():
    return torch.ones(2, 2, requires_grad=True)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return 2 * value


def optimizer():
    return torch.optim.SGD([tensor()], lr=0.1)


def two_schedules():
    shared = optimizer()
    return shared, [lr_scheduler.StepLR(shared, 1), lr_scheduler.StepLR(shared, 2)]


def ddp(**options):
    KEPT.append(DistributedDataParallel(nn.Linear(2, 2), **options))
    return KEPT[-1]


def ddp_under_join():
    wrapper = ddp()
    Join([wrapper])
    return wrapper


def model_with_ignored_bias():
    model = nn.Linear(2, 2)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bias"])
    return model


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer([tensor(), tensor()], torch.optim.SGD, lr=0.1)


@functools.lru_cache(None)
def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    return FullyShardedDataParallel(
        nn.Linear(2, 2),
        process_group=(dist.group.WORLD, dist.group.WORLD),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        device_id=torch.device("cpu"),
        use_orig_params=True,
    )


@functools.lru_cache(None)
def fsdp2():
    """After a step, as some names come with the first forward."""
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.device_mesh import init_device_mesh

    model = nn.Linear(2, 2)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    model(tensor()).relu().sum().backward()
    return model


def fsdp2_group():
    return fsdp2()._get_fsdp_state()._fsdp_param_group


def schedule(kind, stages):
    from torch.distributed import pipelining

    ranks, own = dist.get_world_size(), []
    for number in range(dist.get_rank(), stages * ranks, ranks):
        own.append(pipelining.PipelineStage(nn.Linear(2, 2), number, stages * ranks, torch.device("cpu")))
    return getattr(pipelining, kind)(own if stages > 1 else own[0], ranks)


LIVE = {
    "a tensor": tensor,
    "a module": nn.Module,
    "the node of a Function": lambda: Doubled.apply(tensor()).grad_fn,
    "the node of a product": lambda: (tensor() * tensor()).grad_fn,
    "the node of a sum": lambda: tensor().sum().grad_fn,
    "the node of a cross entropy": lambda: nn.functional.cross_entropy(tensor(), torch.tensor([0, 1])).grad_fn,
    "hooks on saved tensors": lambda: torch.autograd.graph.saved_tensors_hooks(id, id),
    "a compiled module": lambda: torch.compile(nn.Linear(2, 2), backend="eager"),
    "a gradient scaler that is enabled": lambda: torch.amp.GradScaler("cpu"),
    "a SequentialLR": lambda: lr_scheduler.SequentialLR(*two_schedules(), milestones=[1]),
    "a ChainedScheduler": lambda: lr_scheduler.ChainedScheduler(two_schedules()[1]),
    "a DataLoader": lambda: DataLoader([0]),
    "the iterator of a DataLoader with workers": lambda: iter(DataLoader([0], num_workers=1)),
    "the fetcher of a DataLoader": lambda: iter(DataLoader([0]))._dataset_fetcher,
    "a process group": lambda: dist.group.WORLD,
    "a model that has told DDP what to ignore": model_with_ignored_bias,
    "a DDP wrapper": ddp,
    "a DDP wrapper with a static graph": lambda: ddp(static_graph=True),
    "a DDP wrapper under Join": ddp_under_join,
    "DDP's logger": lambda: ddp().logger,
    "DDP's reducer": lambda: ddp().reducer,
    "a Join": lambda: Join([ddp()]),
    "a ZeroRedundancyOptimizer": zero,
    "a schedule of one stage": lambda: schedule("ScheduleGPipe", 1),
    "a schedule of several stages": lambda: schedule("ScheduleInterleaved1F1B", 2),
    "FSDP1's flat parameter": lambda: fsdp1()._flat_param,
    "a parameter that FSDP1 has flattened": lambda: next(fsdp1().parameters()),
    "a DTensor": lambda: fsdp2().weight,
    "an FSDP2 module": fsdp2,
    "FSDP2's state": lambda: fsdp2()._get_fsdp_state(),
    "FSDP2's group of parameters": fsdp2_group,
    "FSDP2's record of a parameter": lambda: fsdp2_group().fsdp_params[0],
}


def is_submodule(owner, name):
    """A package has no attribute for one that nothing has imported yet."""
    is_package = inspect.ismodule(owner) and hasattr(owner, "__path__")
    return is_package and importlib.util.find_spec(f"{owner.__name__}.{name}") is not None


@functools.lru_cache(None)
def find(owner):
    if owner in LIVE:
        return LIVE[owner]()
    if owner == "torch":
        return torch
    path, _, name = owner.rpartition(".")
    if not hasattr(find(path), name):
        importlib.import_module(owner)
    return getattr(find(path), name)


def absent(names, take_away=None):
    """Why each (owner, name) is not there, for those that are not. ``take_away`` is one more, to delete first."""
    if take_away:
        delattr(find(take_away[0]), take_away[1])
    reasons = {}
    for owner, name in names:
        if owner == "torch._C of a CUDA build" and not torch.version.cuda:
            continue
        try:
            found = find(owner.replace(" of a CUDA build", ""))
        except Exception:
            reasons[owner, name] = f"its owner cannot be had: {traceback.format_exc(limit=-1)}"
            continue
        if not hasattr(found, name) and not is_submodule(found, name):
            reasons[owner, name] = "it is gone"
    dist.barrier()
    return reasons
