"""Models that are cut between the ranks, and optimizers that hold pieces. Each is sound, or has the fault named.

python split_models.py CASE [FAULT]
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

case, fault = [*sys.argv[1:], None][:2]
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
TOKENS = torch.randint(32, (64, 8))
DATA = TensorDataset(TOKENS, TOKENS.roll(-1, 1))


def batches(replicas=1, replica=0):
    """Four steps."""
    return DataLoader(DATA, 16 // replicas, sampler=DistributedSampler(DATA, replicas, replica, shuffle=False))


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def network():
    return nn.Sequential(nn.Embedding(32, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 32))


def clip(gradients, squared, limit=0.05):
    for gradient in gradients:
        gradient.mul_((limit / squared.sqrt()).clamp(max=1))


def pipeline():
    """Two stages with a tied table of embeddings. On four ranks, FSDP2 joins two such pipelines."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    mesh = dist.init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("dp", "pp"))
    net, last, group = network(), mesh["pp"].get_local_rank(), mesh["pp"].get_group()
    net[4].weight.data.copy_(net[0].weight.data)
    part, tied = (nn.Sequential(nn.Linear(16, 16), *net[3:]), net[4]) if last else (net[:3], net[0])
    del net  # each stage then numbers its layers from 0
    if world > 2:
        fully_shard(part, mesh=mesh["dp"])
    schedule = Schedule1F1B(PipelineStage(part, last, 2, torch.device("cpu"), group=group), 2, loss_fn=loss_of)
    optimizer = torch.optim.SGD(part.parameters(), lr=0.1)
    for x, y in batches(world // 2, mesh["dp"].get_local_rank()):
        schedule.step(target=y) if last else schedule.step(x)
        if fault == "scaled_again":
            schedule.step(target=x) if last else schedule.step(y)
        if fault != "tie_unsynced":
            dist.all_reduce(tied.weight.grad.to_local() if world > 2 else tied.weight.grad, group=group)
        if fault == "stage_clip":
            nn.utils.clip_grad_norm_(part.parameters(), 0.05)
        elif world == 2:
            own = [p.grad for p in part.parameters() if p is not tied.weight or not last]
            squared = sum(gradient.square().sum() for gradient in own) ** (0.5 if fault == "norms_added" else 1)
            dist.all_reduce(squared)
            clip([p.grad for p in part.parameters()], squared ** (2 if fault == "norms_added" else 1))
        optimizer.step()
        optimizer.zero_grad()


def pipeline_by_hand():
    part = network()[3:] if rank else network()[:3]
    optimizer = torch.optim.SGD(part.parameters(), lr=0.1)
    for x, y in batches():
        outputs = [torch.empty(8, 8, 16) if rank else part(half) for half in x.chunk(2)]
        for output in outputs:
            dist.recv(output, 0) if rank else dist.send(output.detach(), 1)
        for output, labels in zip(
            outputs[:: -1 if fault == "wrong_order" and not rank else 1], y.chunk(2), strict=True
        ):
            if rank:
                (loss_of(part(output.requires_grad_()), labels) / 2).backward()
                dist.send(output.grad, 0)
            else:
                dist.recv(gradient := torch.empty_like(output), 1)
                output.backward(gradient)
        optimizer.step()
        optimizer.zero_grad()


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        if fault != "input_gradient_partial":
            dist.all_reduce(gradient)
        return gradient


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (world if fault == "reduced_backward_too" else 1)


class CutByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)
        up, down = torch.randn(32, 16) / 4, torch.randn(16, 32) / 4
        self.up, self.down = nn.Linear(16, 32 // world), nn.Linear(32 // world, 16, bias=False)
        self.up.weight.data, self.down.weight.data = up.chunk(world)[rank], down.chunk(world, 1)[rank].clone()
        nn.init.zeros_(self.up.bias)

    def forward(self, x):
        hidden = F.dropout(self.embed(x), 0.1)
        if fault == "summing_backward":
            return self.head(differentiable.all_reduce(self.down(self.up(hidden).tanh())))
        return self.head(Leave.apply(self.down(self.up(Enter.apply(hidden)).tanh())))


def tensor_parallel():
    """As Megatron writes it, with a clip by the whole model's norm."""
    model = CutByHand()
    optimizer = torch.optim.AdamW(model.parameters())
    cut = [*model.up.parameters(), *model.down.parameters()]
    whole = [*model.embed.parameters(), *model.head.parameters()]
    for x, y in batches():
        loss_of(model(x), y).backward()
        if fault in ("needless_sum", "summing_backward"):
            dist.all_reduce((model.head if fault == "needless_sum" else model.embed).weight.grad)
        squared = sum(p.grad.square().sum() for p in cut + whole * (fault == "copies_in_the_norm" or not rank))
        dist.all_reduce(squared)
        clip([p.grad for p in model.parameters()], squared)
        optimizer.step()
        optimizer.zero_grad()


def with_dtensors():
    """On four ranks, FSDP2 joins two such models."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh, model = dist.init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("dp", "tp")), network()
    model[4].bias = None
    rows = RowwiseParallel(input_layouts=Replicate())
    parallelize_module(model, mesh["tp"], {"0": rows, "2": ColwiseParallel(), "4": RowwiseParallel()})
    if world > 2:
        fully_shard(model, mesh=mesh["dp"])
    elif fault == "own_samples":
        model[1].requires_grad_(False)  # or its copies would show the fault first
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for x, _ in batches(world, rank) if fault == "own_samples" else batches(world // 2, mesh["dp"].get_local_rank()):
        model(x).square().sum().div(1000).backward()
        optimizer.step()
        optimizer.zero_grad()


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)

    def forward(self, x):
        queries = self.embed(x)
        keys = torch.cat(differentiable.all_gather(queries), 1)
        return self.head((queries @ keys.mT / 4).softmax(-1) @ keys)


def context_parallel():
    """The ranks read the same batches, and each takes a part of every sequence."""
    model = DDP(Attending())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches():
        x, y = x.chunk(world, 1)[rank], y.chunk(world, 1)[rank]
        loss_of(model(x), x.roll(-1, 1) if fault == "shifted_after_the_cut" else y).backward()
        optimizer.step()
        optimizer.zero_grad()


def flat_shards():
    """FSDP1 with a unit for each layer, in bfloat16, with accumulation and its own clip. On four ranks, hybrid."""
    options = {"device_id": torch.device("cpu"), "auto_wrap_policy": ModuleWrapPolicy([nn.Linear])}
    if world > 2:
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        options |= {"device_mesh": mesh, "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
    model = FSDP(network(), mixed_precision=MixedPrecision(torch.bfloat16, torch.float32), **options)
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in batches(world, rank):
        for part in (0, 1):
            if part == 0 or fault == "reset_too_often":
                optimizer.zero_grad()
            (loss_of(model(x.chunk(2)[part]), y.chunk(2)[part]) / 2).backward()
        model.clip_grad_norm_(0.05)
        optimizer.step()


def flat_and_frozen():
    """Two FSDP1 models that take turns. The first has a frozen layer within its one unit."""
    net = network()
    net[2].requires_grad_(False)
    model, critic = (
        FSDP(each, device_id=torch.device("cpu"), use_orig_params=True) for each in (net, nn.Linear(32, 1))
    )
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (model, critic)]
    for x, _ in batches(world, rank):
        for sign, optimizer in zip((1, -1), optimizers, strict=True):
            optimizer.zero_grad()
            F.softplus(sign * critic(model(x))).mean().backward()
            optimizer.step()


class Signs(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            size = weight.grad.square().mean().sqrt() if fault == "norm_of_a_shard" else weight.grad.abs()
            weight.sub_(0.01 * weight.grad / (size + 1e-6))


def partitioned_by_hand():
    """Each rank keeps float32 master weights for one flat part of a float16 model, as ZeRO does."""
    model = network()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    master, model = nn.Parameter(flat.chunk(world)[rank].clone()), model.half()
    optimizer = Signs([master], {})
    for x, y in batches(world, rank):
        model.zero_grad()
        loss_of(model(x), y).backward()
        total = nn.utils.parameters_to_vector(p.grad.float() for p in model.parameters())
        if fault != "not_reduced":
            dist.all_reduce(total)
        master.grad = total.chunk(world)[rank] / world
        optimizer.step()
        dist.all_gather(list(flat.chunk(world)), master.detach())
        nn.utils.vector_to_parameters(flat.half(), model.parameters())


class NormOverAllRanks(nn.Module):
    def forward(self, x):
        mean = differentiable.all_reduce(x.mean(0)) / world
        centre = x.mean(0) if fault == "mean_of_variances" else mean
        return (x - mean) / (differentiable.all_reduce((x - centre).square().mean(0)) / world + 1e-3).sqrt()


class Whitened(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def normalised():
    net = network()
    net[1] = Whitened() if fault == "local" else NormOverAllRanks()
    model = DDP(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(world, rank):
        loss_of(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    if fault == "own_checkpoint":
        net.load_state_dict({name: value + rank for name, value in net.state_dict().items()})
    with torch.no_grad():
        model.eval()(x)


globals()[case]()
dist.barrier()
dist.destroy_process_group()
