"""Pipelines of two ranks, alone or in replicas, trained beside one process. ``train`` says how far they end apart."""

import copy
import dataclasses

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from repro import fixes

WIDTH, STEPS, ROWS = 4, 3, 2  # ROWS are those of a micro-batch
ONE_STAGE_A_RANK = ("GPipe", "1F1B")
V_SHAPED = ("ZBVZeroBubble", "DualPipeV")


@dataclasses.dataclass(frozen=True)
class Job:
    schedule: str
    wrapper: str = ""  # ddp, fsdp2, or fsdp2_layers, which leaves out the stage's own module
    options: dict = dataclasses.field(default_factory=dict)  # for DDP, or for fully_shard on the layers
    micro_batches: int = 4
    calls: int = 1  # of step(), for one optimizer step
    between_calls: str = ""  # eval, unshard, or defer, which passes finalize_gradients=False to the second call
    scaling: str = "schedule"  # or loss, with scale_grads=False; or overridden, by a stage that scales nothing
    tied: bool = False
    frozen: str = ""  # before or after the wrapping
    checkpointed: bool = False
    spare: str = ""  # a layer that is used never, or on_replica_0
    batch_norm: bool = False
    bf16: str = ""  # the name of the dtype that FSDP2 reduces in
    comm_hook: bool = False
    set_to_none: bool = True


class Stage(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, self.replica = job, 0
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)) for _ in range(2)
        )
        self.own = nn.Linear(WIDTH, WIDTH)
        self.spare = nn.Linear(WIDTH, WIDTH) if job.spare else None
        self.norm = nn.Identity()

    def freeze(self):
        self.layers[0].requires_grad_(False)
        self.layers[1][0].bias.requires_grad_(False)

    def forward(self, x):
        x = self.own(self.norm(x))
        for layer in self.layers:
            x = x + (checkpoint(layer, x, use_reentrant=False) if self.job.checkpointed else layer(x))
        if self.job.spare == "on_replica_0" and self.replica == 0:
            x = x + self.spare(x)
        return x


def wrap(job, module, mesh):
    if job.wrapper == "ddp":
        ddp = DistributedDataParallel(module, process_group=mesh.get_group(), **job.options)
        if job.comm_hook:
            ddp.register_comm_hook(mesh.get_group(), default_hooks.allreduce_hook)
        return ddp
    if job.wrapper:
        policy = MixedPrecisionPolicy(*[torch.bfloat16, getattr(torch, job.bf16)] if job.bf16 else [])
        for layer in module.layers:
            fully_shard(layer[0], mesh=mesh, mp_policy=policy, **job.options)
            fully_shard(layer, mesh=mesh, mp_policy=policy, **job.options)
        if job.wrapper == "fsdp2":
            fully_shard(module, mesh=mesh, mp_policy=policy)
    return module


def loss_of(output, target):
    return nn.functional.mse_loss(output.float(), target)


def build_schedule(job, modules, count, mesh):
    stages = []
    for index, module in modules.items():
        wrapped = wrap(job, module, mesh["replicas"])
        if job.frozen == "after":
            module.freeze()
        stages.append(
            pipelining.PipelineStage(wrapped, index, count, torch.device("cpu"), group=mesh.get_group("pipe"))
        )
        if job.scaling == "overridden":
            stages[-1].scale_grads = lambda factor: None
    divisor = 1 if job.scaling == "schedule" else job.micro_batches
    return getattr(pipelining, f"Schedule{job.schedule}")(
        stages[0] if job.schedule in ONE_STAGE_A_RANK else stages,
        job.micro_batches,
        loss_fn=lambda output, target: loss_of(output, target) / divisor,
        scale_grads=job.scaling != "loss",
    )


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def relative_error(ours, theirs):
    if ours is None or theirs is None:
        return float(ours is not theirs)
    return float(((whole(ours) - theirs).norm() / theirs.norm()).nan_to_num(1.0))  # max() would pass over a NaN


def run(job, mesh):
    """Each step's worst error of a gradient against one process, and this rank's weights and buffers at the end."""
    torch.manual_seed(0)
    replica, rank = mesh.get_coordinate()
    count = 2 if job.schedule in ONE_STAGE_A_RANK else 4
    model = nn.Sequential(*[Stage(job) for _ in range(count)])
    if job.batch_norm:  # in a later stage, torch 2.13's shape inference would feed it uninitialized memory
        model[0].norm = nn.BatchNorm1d(WIDTH)
    if job.tied:
        model[-1].own.weight = model[0 if job.schedule in V_SHAPED else 1].own.weight
    for stage in model if job.frozen == "before" else ():
        stage.freeze()
    alone = copy.deepcopy(model)
    held = (rank, 3 - rank) if job.schedule in V_SHAPED else range(rank, count, 2)
    for stage in model:
        stage.replica = replica
    schedule = build_schedule(job, {index: model[index] for index in held}, count, mesh)
    ours, theirs = (nn.ModuleList(net[index] for index in held) for net in (model, alone))
    pairs = list(zip(ours.parameters(), theirs.parameters(), strict=True))
    optimizers = [torch.optim.SGD(net.parameters(), 0.02) for net in (ours, alone)]
    errors = []
    for _ in range(STEPS):
        for call in range(job.calls):
            data = torch.randn(mesh.size(0), 2, job.micro_batches * ROWS, WIDTH)
            inputs = [data[replica, 0]] if 0 in held else []
            target = {"target": data[replica, 1]} if count - 1 in held else {}
            deferred = {"finalize_gradients": False} if job.between_calls == "defer" and call == 1 else {}
            if job.between_calls == "unshard":
                for unit in filter(lambda module: isinstance(module, FSDPModule), ours.modules()):
                    unit.unshard()
            schedule.step(*inputs, **target, **deferred)
            if job.between_calls == "eval":
                with torch.no_grad():
                    schedule.eval(*inputs, **target)
            for number, (x, y) in enumerate(data):
                for stage in alone:
                    stage.replica = number
                output = torch.cat([alone(rows) for rows in x.split(ROWS)])
                (loss_of(output, y) / len(data)).backward()
        errors.append(max(relative_error(mine.grad, other.grad) for mine, other in pairs))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(job.set_to_none)
    return errors, {name: whole(value).clone() for name, value in ours.state_dict().items()}


def new_mesh():
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("replicas", "pipe"))


def train(bugs, options):
    fixes.apply(*bugs)
    return max(run(Job(**options), new_mesh())[0])


def train_without_and_with(bugs, options):
    """For a healthy job, which must end in the same state."""
    mesh = new_mesh()
    errors, state = run(Job(**options), mesh)
    fixes.apply(*bugs)
    exactly = {} if options.get("wrapper") == "ddp" else {"rtol": 0, "atol": 0}  # DDP may average one time fewer
    torch.testing.assert_close(run(Job(**options), mesh)[1], state, **exactly)
    return max(errors)
