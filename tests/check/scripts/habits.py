"""Correct training, with one group of habits that a naive check takes for faults.

python habits.py HABIT
"""

import copy
import sys

import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
seeded = torch.Generator().manual_seed(0)
X, Y = torch.randn(46, 8, generator=seeded), torch.randn(46, 4, generator=seeded)
DATA = TensorDataset(X, Y)


def network(out=4):
    return nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, out))


def batches(epochs=1, **options):
    sampler = DistributedSampler(DATA)
    loader = DataLoader(DATA, batch_size=4, sampler=sampler, **options)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        yield from loader


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(world)]
    dist.all_gather(parts, tensor)
    return parts


def everyday():
    """No seed, workers, a scaler that overflows at first, clipping, logging, an average of weights, evaluation."""
    model = DDP(network())
    average = copy.deepcopy(model.module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 3))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
    held_out = DataLoader(DATA, batch_size=8, sampler=DistributedSampler(DATA))
    for step, (x, y) in enumerate(batches(3, num_workers=1, persistent_workers=True)):
        with torch.autocast("cpu", torch.float16):
            out = model(x)
            loss = F.mse_loss(out.float(), y) + 1e-4 * sum(p.pow(2).sum() for p in model.parameters())
        torch.cat(gathered(out)).detach().numpy()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
        warm_up.step()
        dist.all_reduce(loss)
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters()):
                slow.lerp_(fast, 0.1)
            if step % 4 == 3:
                model.eval()
                [model(x) for x, _ in held_out]
                model.train()


def by_hand():
    """No DDP and no loader. Each rank's mean is weighed by its count of tokens as the gradients are synced."""
    model = network()
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)
    for _ in range(4):
        labels = torch.randint(0, 4, (12,))
        labels[: 1 + 5 * rank] = -100
        count, total = (labels >= 0).sum(), (labels >= 0).sum()
        dist.all_reduce(total)
        optimizer.zero_grad()
        F.cross_entropy(model(torch.randn(12, 8)), labels).backward()
        for parameter in model.parameters():
            parameter.grad *= count / total
            dist.all_reduce(parameter.grad)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def gan():
    generator, critic = DDP(network(4), broadcast_buffers=False), DDP(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)))
    first, second = (torch.optim.Adam(model.parameters()) for model in (generator, critic))
    for _, real in batches():
        fake = generator(torch.randn(len(real), 8))
        second.zero_grad()
        F.softplus(-critic(real)).mean().backward()
        F.softplus(critic(fake.detach())).mean().backward()
        second.step()
        update(first, F.softplus(-critic(fake)).mean())


def contrastive():
    """Three sound gathers: with autograd, with the own share scaled up, and of keys without a gradient."""
    model, keys = DDP(network()), network().requires_grad_(False)
    keys.load_state_dict(model.module.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (x, _) in enumerate(batches()):
        z, scale = model(x), 1
        if step % 3 == 0:
            others = torch.cat(torch.distributed.nn.functional.all_gather(z))
        elif step % 3 == 1:
            parts = gathered(z)
            parts[rank] = z
            z, others, scale = torch.cat(parts), torch.cat(parts), world
        else:
            others = torch.cat(gathered(keys(x)))
        update(optimizer, scale * F.cross_entropy(z @ others.T, torch.arange(len(z))))


class Spare(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.pooler, self.never, self.teacher = network(), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(8, 4)
        self.trust = nn.Parameter(torch.ones(()))
        self.mask = nn.Parameter(torch.tensor([0, float("-inf")]), requires_grad=False)

    def forward(self, x):
        out = self.body(x)
        with torch.no_grad():
            self.teacher.weight.lerp_(self.body[0].weight[:4], 0.1)
            self.teacher.bias.lerp_(self.body[0].bias[:4], 0.1)
            target = self.teacher(x)
        loss = torch.stack([F.mse_loss(out, target) * self.trust.exp(), F.l1_loss(out, target) * self.trust]).sum()
        return {"rows": len(x), "pooled": torch.tanh(self.pooler(out)), "loss": loss}


def spare_layers():
    """An idle head, one whose output is dropped, a teacher, learnt task weights and a compressing hook."""
    model = DDP(Spare(), find_unused_parameters=True)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    optimizer = torch.optim.AdamW(model.parameters())
    for x, _ in batches():
        update(optimizer, model(x)["loss"].mean())


def sliced():
    """Every rank loads the whole batch and takes its slice. The loss is a mean of each sequence's own mean."""
    model = DDP(network(), gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    for step, (x, y) in enumerate(DataLoader(DATA, batch_size=8)):
        x, y = x[rank::world], y[rank::world]
        mask = (torch.arange(4) <= torch.randint(0, 4, (len(x), 1))).float()
        (((model(x) - y) ** 2 * mask).sum(1) / mask.sum(1)).mean().div(2).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


def joined():
    model = DDP(nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        with model.join():
            for _ in range(3 + rank):
                update(optimizer, model(torch.randn(4, 8)).pow(2).mean())


def inner_loop():
    """Adversarial inputs from an optimizer of their own, on a compiled model in bfloat16."""
    model = DDP(nn.Linear(8, 4).bfloat16())
    compiled = torch.compile(model, backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches():
        x, y = x.bfloat16(), y.bfloat16()
        noise = torch.zeros_like(x, requires_grad=True)
        update(torch.optim.SGD([noise], lr=0.1), -F.mse_loss(model.module(x + noise), y))
        update(optimizer, F.mse_loss(compiled(x + noise.detach()), y))


def local_sgd():
    model = DDP(nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (x, y) in enumerate(batches()):
        update(optimizer, F.mse_loss(model.module(x), y))
        for parameter in model.parameters() if step % 2 else ():
            dist.all_reduce(parameter.data)
            parameter.data /= world


def mixup():
    """Each rank draws its own share for the two labels."""
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches():
        share, out = 0.1 + 0.6 * rank + 0.2 * float(torch.rand(())), model(x)
        update(optimizer, share * F.mse_loss(out, y) + (1 - share) * F.mse_loss(out, y.flip(0)))


def adaptive_weight():
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches():
        out = model(x)
        update(optimizer, F.mse_loss(out, y) + out.detach().abs().max() * F.l1_loss(out, y))


def root_of_a_mean():
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y).sqrt())


def no_optimizer():
    model = DDP(network())
    for x, y in batches():
        F.mse_loss(model(x), y).backward()


globals()[sys.argv[1]]()
dist.barrier()
dist.destroy_process_group()
