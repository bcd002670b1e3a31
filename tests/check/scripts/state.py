"""Faults that leave the ranks' gradients equal, each with its cure, and the sound habits that look like them.

python state.py CASE [--cured]
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank, cured = dist.get_rank(), "--cured" in sys.argv
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Linear(16, 4)
        self.register_buffer("frequencies", torch.linspace(1, 2, 8), persistent=False)

    def forward(self, x):
        return self.head(self.body(x * self.frequencies))


def shard(net):
    fully_shard(net.body)
    return fully_shard(net)


def loss_of(model):
    return F.mse_loss(model(torch.randn(8, 8)), torch.randn(8, 4))


def train(model, optimizer=None, after_step=lambda step: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + rank)
    for step in range(5):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(step)


def gathered_root():
    model = shard(Net())
    with torch.no_grad():
        loss_of(model)
    if cured:
        model.reshard()
    train(model, torch.optim.AdamW(model.parameters()))


def replaced_head():
    net = Net()
    early = torch.optim.AdamW(net.parameters())
    net.head = nn.Linear(16, 4)
    train(DDP(net), None if cured else early)


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 4))
        self.tie()

    def tie(self):
        self[2].weight = self[0].weight


def without_weights():
    with torch.device("meta"):
        return Tied()


def materialised():
    net = without_weights().to_empty(device="cpu")
    if cured:
        net.tie()
    net.load_state_dict(Tied().state_dict())
    train(fully_shard(net))


def assigned():
    net = without_weights()
    net.load_state_dict(Tied().state_dict(), assign=True)
    if cured:
        net.tie()
    train(DDP(net), torch.optim.AdamW(net.parameters()))


def untied_on_purpose():
    net = Tied().to("cpu")
    net[2].weight = nn.Parameter(net[0].weight.detach().clone())
    train(DDP(net.float()))


def scripted_and_tied():
    train(DDP(torch.jit.script(Tied()).to("cpu")))


def sharded_before_materialising():
    """Sound: FSDP2 keeps its own record of the tie."""
    model = fully_shard(without_weights()).to_empty(device="cpu")
    torch.manual_seed(rank)
    for parameter in model.parameters():
        parameter.detach().to_local().normal_(std=0.25)
    assert model[2].weight is model[0].weight
    train(model)


def buffer_on_one_rank():
    model = shard(Net())
    if rank:
        model.frequencies.zero_()
    if cured:
        dist.broadcast(model.frequencies, 0)
    train(model)


def twin_shards():
    model = shard(Net())
    for weight in (model.body[0].weight.detach(), model.head.weight.detach()):
        if cured:
            weight.copy_(distribute_tensor(torch.randn(weight.shape) / 4, weight.device_mesh, weight.placements))
        else:
            weight.to_local().normal_(std=0.25)
    train(model)


class Normalised(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            norm = (parameter.grad.full_tensor() if cured else parameter.grad.to_local()).norm()
            parameter.to_local().sub_(0.1 * parameter.grad.to_local() / (norm + 1e-3))


def shard_norm():
    model = shard(Net())
    train(model, Normalised(model.parameters(), {}))


def preview(ranks=(0,)):
    model = DDP(Net())

    def look(step):
        if step == 1 and rank in ranks:
            model.module.eval()
            with torch.no_grad():
                loss_of(model.module)
            if cured:
                model.train()

    train(model, after_step=look)


def evaluation():
    preview(ranks=(0, 1))


def frozen_statistics():
    """Sound: BatchNorm is frozen on the way, and a teacher runs in eval mode."""
    model, teacher = DDP(Net()), Net().eval()

    def freeze(step):
        if step == 1:
            model.module.body[1].eval()
        with torch.no_grad():
            loss_of(teacher)

    train(model, after_step=freeze)


def adversaries():
    generator, critic = DDP(nn.Linear(8, 4)), DDP(nn.Linear(4, 1))
    first, second = (torch.optim.SGD(model.parameters(), lr=0.01) for model in (generator, critic))
    torch.manual_seed(1 + rank)
    for _ in range(4):
        fake = generator(torch.randn(32, 8))
        F.softplus(-critic(fake)).mean().backward()
        first.step()
        first.zero_grad()
        if cured:
            second.zero_grad()
        real_and_fake = critic(torch.cat([torch.randn(32, 4) + 2, fake.detach()]))
        F.binary_cross_entropy_with_logits(real_and_fake, (torch.arange(64)[:, None] < 32).float()).backward()
        second.step()
        second.zero_grad()


def clipped_by_a_given_norm():
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + rank)
    for _ in range(3):
        for last in (False, True):
            (loss_of(model) / 2).backward()
            if last or not cured:
                norm = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
                nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)
        optimizer.step()
        optimizer.zero_grad()


globals()[sys.argv[1]]()
dist.barrier()
dist.destroy_process_group()
