"""Features of torch and its libraries that go wrong together. Each job is sound, or has the fault named.

python combinations.py CASE [VARIANT]
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

case, *words = sys.argv[1:]
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
DATA = TensorDataset(torch.randn(64, 8), torch.randn(64, 8))
CPU = torch.device("cpu")


def batches(replicas=world, replica=rank, data=DATA):
    """Four steps."""
    return DataLoader(data, 16 // replicas, sampler=DistributedSampler(data, replicas, replica, shuffle=False))


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.Linear(8, 8))


def train(model, optimizer, loader, loss_of=F.mse_loss, clip=lambda: None):
    for x, y in loader:
        loss_of(model(x), y).backward()
        clip()
        optimizer.step()
        optimizer.zero_grad()


def sgd(*models):
    return torch.optim.SGD([p for model in models for p in model.parameters()], lr=0.1, foreach=False)


def tp_tied():
    model = nn.Sequential(nn.Embedding(16, 8), nn.Tanh(), nn.Linear(8, 16, bias=False))
    model[2].weight = model[0].weight
    plan = {"0": RowwiseParallel(input_layouts=Replicate()), "2": ColwiseParallel(output_layouts=Replicate())}
    parallelize_module(module=model, device_mesh=dist.init_device_mesh("cpu", (world,)), parallelize_plan=plan)
    if "tied_again" in words:
        model[2].weight = model[0].weight
    train(model, sgd(model), batches(1, 0, TensorDataset(*torch.randint(16, (2, 64)))), F.cross_entropy)


def tp_clipped():
    """On four ranks, FSDP2 joins two such models."""
    mesh, model = dist.init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("dp", "tp")), network()
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if world > 2:
        fully_shard(model, mesh=mesh["dp"])

    def by_mesh():
        groups = {}
        for parameter in model.parameters():
            groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        norms = [nn.utils.get_total_norm([p.grad for p in group]) for group in groups.values()]
        whole = torch.stack([norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]).norm()
        for group in groups.values():
            nn.utils.clip_grads_with_norm_(group, 0.05, whole)

    def at_once():
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)

    loader = batches(world // 2, mesh["dp"].get_local_rank())
    train(model, sgd(model), loader, clip=by_mesh if "by_mesh" in words else at_once)


def tp_replicated():
    """On four ranks."""
    from torch.distributed._composable import replicate, replicate_with_fsdp

    mesh, model = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), network()
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if "with_fsdp" in words:
        replicate_with_fsdp.replicate(model, mesh=mesh["dp"])
    else:
        replicate(model, device_mesh=mesh["dp"])
    train(model, sgd(model), batches(2, mesh["dp"].get_local_rank()))


def pipeline():
    """pipeline SCHEDULE [WRAPPER] [MORE]. On four ranks, the wrapper joins two pipelines."""
    from torch.distributed import pipelining
    from torch.distributed._composable import replicate, replicate_with_fsdp

    mesh = dist.init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("dp", "pp"))
    place, replicas = mesh["pp"].get_local_rank(), mesh["dp"]
    own = [place] if words[0] in ("GPipe", "1F1B") else [place, 3 - place if "ZBV" in words[0] else place + 2]
    layers = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2 * len(own))]
    if "tied" in words:
        layers[3][0].weight = layers[0][0].weight
    parts = [layers[index] for index in own]
    del layers
    for part in parts:
        if "fsdp2" in words:
            fully_shard(part[0], mesh=replicas, reshard_after_forward=False if "kept" in words else None)
            fully_shard(part, mesh=replicas)
        elif "replicate" in words:
            replicate(part, process_group=replicas.get_group())
        elif "with_fsdp" in words:
            replicate_with_fsdp.replicate(part, mesh=replicas)
    if "ddp" in words:
        parts = [DDP(part, process_group=replicas.get_group()) for part in parts]
    stages, count = [], 2 * len(own)
    for index, part in zip(own, parts, strict=True):
        shapes = [torch.empty(8 // world, 8, requires_grad=index + end > 0) for end in (0, 1) if "shapes" in words]
        stages.append(pipelining.PipelineStage(part, index, count, CPU, *shapes, group=mesh["pp"].get_group()))
    by_hand, calls = "divided_by_hand" in words, 2 if "accumulated" in words else 1
    schedule = getattr(pipelining, f"Schedule{words[0]}")(
        stages if len(stages) > 1 else stages[0],
        4,
        loss_fn=lambda output, y: F.mse_loss(output, y) / (4 * calls if by_hand else calls),
        scale_grads=not by_hand,
    )
    optimizer = sgd(nn.ModuleList(parts))
    for batch in batches(world // 2, replicas.get_local_rank()):
        for x, y in zip(*(each.chunk(calls) for each in batch), strict=True):
            schedule.step(*[x] * (0 in own), target=y if count - 1 in own else None)
        optimizer.step()
        optimizer.zero_grad()


def broadcast_load():
    from torch.distributed.checkpoint import state_dict as states

    model = fully_shard(network())
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, batches())
    whole = states.StateDictOptions(full_state_dict=True, cpu_offload=True)  # the other ranks get empty dicts
    weights, moments = states.get_state_dict(model, optimizer, options=whole)
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    if "in_two_calls" in words:
        states.set_model_state_dict(model, weights, options=options)
        states.set_optimizer_state_dict(model, optimizer, moments, options=options)
    else:
        states.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options)
    train(model, optimizer, batches())


def one_output():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    model = network().append(nn.Linear(8, 1))
    mesh = dist.init_device_mesh("cpu", (world,)) if "mesh" in words else None
    model = FSDP(model, device_id=CPU, use_orig_params=True, device_mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, batches(), lambda output, y: F.mse_loss(output, y[:, :1]))
    state = dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id="checkpoint")
    saved = [each.detach().clone() for each in model.parameters()]
    train(model, optimizer, batches(), lambda output, y: F.mse_loss(output, y[:, :1]))
    state = dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))
    planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False) if "planner" in words else None
    dcp.load(state, checkpoint_id="checkpoint", planner=planner)
    states.set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert all(map(torch.equal, saved, model.parameters()))


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, with nothing to compile
    return deepspeed


def zero_config(stage, **more):
    zero = {"stage": stage, "reduce_bucket_size": 10000, "allgather_bucket_size": 10000}
    return {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero, **more}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.experts = network(), nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, x):
        hidden, total = self.body(x), 0
        for number, expert in enumerate(self.experts):
            chosen = x[:, :1] == number
            if chosen.any() or "all_run" in words:
                total = total + expert(hidden) * chosen
        return total


def zero_experts():
    """zero_experts STAGE [all_run]"""
    DATA.tensors[0][:, 0] = torch.arange(len(DATA)) % 2  # so each rank's samples all choose one expert
    net, config = Experts(), zero_config(int(words[0]), gradient_clipping=0.0)
    engine = import_deepspeed().initialize(model=net, optimizer=torch.optim.AdamW(net.parameters()), config=config)[0]
    for x, y in batches():
        engine.backward(F.mse_loss(engine(x), y))
        engine.step()


def accelerated():
    from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin

    if "fsdp" in words:
        accelerator = Accelerator(cpu=True, fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
    elif "deepspeed" in words:
        import_deepspeed()
        config = zero_config(2, **({"gradient_clipping": 0.05} if "configured" in words else {}))
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
    else:
        accelerator = Accelerator(cpu=True)
    net = network()
    loader = batches() if "deepspeed" in words else accelerator.prepare(DataLoader(DATA, 8))
    model, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters()))
    for x, y in loader:
        accelerator.backward(F.mse_loss(model(x), y))
        accelerator.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()


globals()[case]()
dist.barrier()
dist.destroy_process_group()
