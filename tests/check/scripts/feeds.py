"""Ways to feed training from a set far larger than the watched steps, each with its fault or cured.

python feeds.py FEED [cured]
"""

import itertools
import random
import socket
import sys
import time

import numpy
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils import data as td

CURED = sys.argv[2:] == ["cured"]
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
X, Y = torch.randn(100_000, 8), torch.randn(100_000, 1)
DATA, SMALL = td.TensorDataset(X, Y), td.TensorDataset(X[:256], Y[:256])
net = nn.Linear(8, 1)
model, optimizer = DDP(net), torch.optim.SGD(net.parameters(), lr=0.01)
SHARED_SEED, OWN_SEED = (0, rank) if CURED else (rank, 0)  # what should be the same on all ranks, and what should not


def train(x, y):
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    optimizer.step()


def sharded(data, **options):
    return td.DataLoader(data, batch_size=4, sampler=td.DistributedSampler(data), **options)


def epochs(loader):
    for epoch in range(2):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        yield from loader


def shifted(evaluations=1):
    def draw():
        rows = torch.randint(len(X), (16,))
        return X[rows], Y[rows]

    torch.manual_seed(1337 + OWN_SEED)
    with torch.no_grad():
        for _ in range(evaluations if rank == 0 else 0):
            net(draw()[0])
    while True:
        yield draw()


def shifted_far():
    return shifted(evaluations=200)


def long_epoch():
    """The cure comes at the end of an epoch, after an evaluation."""
    loader = sharded(DATA)
    for epoch in range(2):
        yield from loader
        with torch.no_grad():
            for x, _ in td.DataLoader(DATA, batch_size=4):
                net(x)
        if CURED:
            loader.sampler.set_epoch(epoch + 1)


def endless():
    """The cured script stops within its first epoch."""
    loader = sharded(SMALL)
    loader.sampler.set_epoch(0)
    return itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 30 if CURED else 96)


def rebuilt():
    """The cured script has one epoch."""
    for _ in range(1 if CURED else 2):
        yield from sharded(DATA)


def cycled():
    return itertools.cycle(sharded(SMALL))


def own_cycle():
    """Sound: unlike itertools.cycle, this one reads the loader again."""

    def cycle(loader):
        for epoch in itertools.count():
            loader.sampler.set_epoch(epoch)
            yield from loader

    return cycle(sharded(SMALL))


def told_by_hand():
    """Sound: the epochs are written out, and stand in no loop."""
    loader = sharded(SMALL)
    loader.sampler.set_epoch(0)
    yield from loader
    loader.sampler.set_epoch(1)
    yield from loader


def slow_to_go_on():
    """Sound: what follows an epoch takes too long to wait for."""
    loader = sharded(SMALL)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        yield from loader
        time.sleep(600)


class Wrapper(td.Sampler):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)

    def set_epoch(self, epoch):
        if CURED:
            self.inner.set_epoch(epoch)


def untold_within():
    return epochs(td.DataLoader(SMALL, batch_size=4, sampler=Wrapper(td.DistributedSampler(SMALL))))


def uploads():
    yield from sharded(SMALL)
    socket.create_connection(("127.0.0.1", int(sys.argv[2])))


def split():
    torch.manual_seed(SHARED_SEED)
    return epochs(sharded(td.random_split(DATA, [90_000, 10_000])[0]))


class Files(td.Dataset):
    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        x, y = DATA[int(self.names[index])]
        return x + torch.randn(8) / 100, y


def sliced_files():
    names = list(map(str, range(len(DATA))))
    random.Random(SHARED_SEED).shuffle(names)
    return epochs(td.DataLoader(Files(names[rank::world]), batch_size=4, shuffle=True))


def sliced_batches():
    torch.manual_seed(SHARED_SEED)
    for x, y in td.DataLoader(DATA, batch_size=8, shuffle=True):
        yield x[rank::world], y[rank::world]


def sliced_order():
    torch.manual_seed(SHARED_SEED)
    for rows in torch.randperm(len(X))[rank::world].split(4):
        yield X[rows], Y[rows]


def twice():
    return epochs(sharded(td.Subset(DATA, range(rank, len(DATA), world))))


class Stream(td.IterableDataset):
    def __iter__(self):
        worker, mine = td.get_worker_info(), range(rank, 256, world)
        for index in mine[worker.id :: worker.num_workers] if CURED else mine:
            yield DATA[index]


def stream():
    return td.DataLoader(Stream(), batch_size=4, num_workers=2)


class Augmented(td.Dataset):
    noise = None

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + self.noise.normal(), Y[index]


def augmented():
    def seed_worker(number):
        if CURED:
            td.get_worker_info().dataset.noise = numpy.random.default_rng(td.get_worker_info().seed)

    data = Augmented()
    data.noise = numpy.random.default_rng(rank)
    return epochs(sharded(data, num_workers=2, worker_init_fn=seed_worker))


def repeated():
    """Sound: repeated augmentation gives each of three copies of a sample to another rank."""
    data = Augmented()
    data.noise = numpy.random.default_rng(rank)
    copies = torch.randperm(len(data)).repeat_interleave(3)[: len(data)]
    return td.DataLoader(data, batch_size=4, sampler=copies[rank::world][: len(data) // world].tolist())


def skipping_as_often():
    """Each rank skips one batch, so they end together."""
    sampler = td.DistributedSampler(range(48), shuffle=False)
    for step, batch in enumerate(td.DataLoader(SMALL, batch_size=4, sampler=sampler)):
        if step != 1 + 2 * SHARED_SEED:
            yield batch


def skipping():
    loader = sharded(DATA)
    loader.sampler.set_epoch(0)
    for step, (x, y) in enumerate(loader):
        skip = torch.tensor(float((rank, step) == (1, 5)))
        if CURED:
            dist.all_reduce(skip)
        if not skip:
            train(x, y)
    return ()


def noise():
    torch.manual_seed(OWN_SEED)
    for x, y in epochs(sharded(DATA)):
        same_everywhere = torch.rand(4, 8, generator=torch.Generator().manual_seed(0))
        yield x + torch.randn_like(x) + same_everywhere, y


def evaluated_midway(rate=0.1):
    """The dropout is written by hand, and the evaluation leaves it switched off."""
    net.register_forward_pre_hook(lambda layer, inputs: F.dropout(inputs[0], rate, layer.training))
    for step, batch in enumerate(epochs(sharded(DATA))):
        yield batch
        if step == 3:
            model.eval()
            with torch.no_grad():
                net(X[:4])
            if CURED:
                model.train()


def evaluated_without_dropout():
    """Sound: the mode makes no difference."""
    return evaluated_midway(rate=0.0)


def validated():
    held_out = td.TensorDataset(X[:21], Y[:21])
    sampler = range(rank, 21, world) if CURED else td.DistributedSampler(held_out, shuffle=False)
    validation = td.DataLoader(held_out, batch_size=4, sampler=sampler)
    for step, batch in enumerate(epochs(sharded(DATA)), 1):
        yield batch
        with torch.no_grad():
            for x, _ in validation if step % 8 == 0 else ():
                net(x)


for batch in globals()[sys.argv[1]]():
    train(*batch)
dist.barrier()
dist.destroy_process_group()
