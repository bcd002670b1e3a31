"""Plain DDP that saves every 4 steps and goes on from ./last.pt: torchrun --nproc-per-node 2 by_hand.py [WORD ...]

Sound:  unseeded (the weights), slices (no DataLoader), noise (added to the inputs), augmented (by the dataset)
        best (also exports the weights alone, and sooner), thread (saves a clone on a slow thread, and renames it)
        slow-shard (rank 1 writes a file of its own, late and with no barrier), rotates (deletes the older checkpoint)
        accumulates, mid-window (saves there, with the gradients), scaled, dict-average, flat-average
        remaining (builds its schedule anew for the steps that remain), draws (samples its batches at random)
        short (ends at its first checkpoint), never (saves nothing)
        late-mark (marks a checkpoint as whole only when it saves the next)
Lost:   no-weights, no-buffers, no-optimizer, no-scheduler, no-scaler, no-average, no-count (of the average's updates)
        no-position, no-epoch, no-gradients, no-random, rank-0-random, no-warm-up (of the loss), new-split
        no-train (goes on in eval mode), new-labels
        live (with thread: saves the tensors that training changes), raises (when it loads)
"""

import copy
import os
import sys
import threading
import time
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

WORDS = sys.argv[1:]
WINDOW = 2 if {"accumulates", "mid-window"} & set(WORDS) else 1
LAST = 4 if "short" in WORDS else 18


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(8), y


class Average:
    def __init__(self):
        self.updates, self.shadow = 0, copy.deepcopy(self.read())

    def read(self):
        if "flat-average" in WORDS:
            return parameters_to_vector(net.parameters()).detach()
        return {name: weight.detach() for name, weight in net.named_parameters()}

    def update(self):
        self.updates += 1
        weight, now = 9 / (10 + self.updates), self.read()
        if "flat-average" in WORDS:
            self.shadow = self.shadow.lerp(now, weight)
        else:
            self.shadow = {name: kept.lerp(now[name], weight) for name, kept in self.shadow.items()}


def schedule(start):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, 10 / (1 + start + step)))


def write(state):
    time.sleep(0.5 * ("thread" in WORDS))
    torch.save(state, "last.tmp")
    time.sleep(0.5 * ("thread" in WORDS))
    if "late-mark" in WORDS and os.path.exists("next.pt"):
        os.replace("next.pt", "last.pt")
    os.replace("last.tmp", "next.pt" if "late-mark" in WORDS else "last.pt")


def save():
    own = {"random": torch.get_rng_state(), "gradients": [weight.grad for weight in net.parameters()]}
    if "slow-shard" in WORDS:
        time.sleep(rank)
        torch.save(own, f"rank{rank}.pt")
    ranks = [None] * dist.get_world_size()
    if "slow-shard" not in WORDS:
        dist.all_gather_object(ranks, own)
    if rank:
        return
    state = {name: part.state_dict() for name, part in parts.items()}
    state.update(batches=batches, ranks=ranks, average=average and vars(average))
    if "rotates" in WORDS:
        Path("last.pt").unlink(missing_ok=True)
    if "thread" in WORDS:
        for earlier in threads:
            earlier.join()
        threads.append(threading.Thread(target=write, args=(state if "live" in WORDS else copy.deepcopy(state),)))
        threads[-1].start()
    else:
        write(state)


def load():
    saved = torch.load("last.pt")
    assert "raises" not in WORDS, "this checkpoint is of another version"
    net.train("no-train" not in WORDS)
    if "new-labels" in WORDS:
        data.tensors[1].neg_()
    if "no-buffers" in WORDS:
        saved["weights"].update(net.named_buffers())
    for name, part in parts.items():
        if f"no-{name}" not in WORDS and not (name == "scheduler" and "remaining" in WORDS):
            part.load_state_dict(saved[name])
    if "remaining" in WORDS:
        parts["scheduler"] = schedule(saved["batches"] // WINDOW)
    if average and "no-average" not in WORDS:
        average.shadow = saved["average"]["shadow"]
        average.updates = 0 if "no-count" in WORDS else saved["average"]["updates"]
    own = torch.load(f"rank{rank}.pt") if "slow-shard" in WORDS else saved["ranks"][rank % len(saved["ranks"])]
    if "no-gradients" not in WORDS:
        for weight, gradient in zip(net.parameters(), own["gradients"]):
            weight.grad = gradient
    return saved["batches"], (saved["ranks"][0] if "rank-0-random" in WORDS else own)["random"]


def epoch_from(epoch, start):
    if "draws" in WORDS:
        return (data[torch.randint(96, (4,))] for _ in range(start, len(loader)))
    if "slices" in WORDS:
        return (data[8 * index + 4 * rank : 8 * index + 4 * rank + 4] for index in range(start, len(loader)))
    loader.sampler.set_epoch(epoch - first_epoch * ("no-epoch" in WORDS))
    return islice(loader, start, None)


dist.init_process_group("gloo")
rank, threads = dist.get_rank(), []
source = torch.Generator().manual_seed(0)
data = (Augmented if "augmented" in WORDS else TensorDataset)(*torch.randn(2, 96, 8, generator=source))
share = random_split(data, [48, 48], None if "new-split" in WORDS else source)[0]
loader = DataLoader(share, 4, sampler=DistributedSampler(share), generator=torch.Generator())
if "unseeded" not in WORDS:
    torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 8))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3, enabled="scaled" in WORDS)
parts = {"weights": net, "optimizer": optimizer, "scheduler": schedule(0), "scaler": scaler}
average = Average() if {"dict-average", "flat-average"} & set(WORDS) else None

batches, random_state = load() if os.path.exists("last.pt") else (0, None)
first_epoch, skipped = divmod(batches, len(loader))
resumed_at = batches
torch.manual_seed(1 + rank + 2 * batches)
for epoch in range(first_epoch, 100):
    remaining = iter(epoch_from(epoch, skipped if epoch == first_epoch and "no-position" not in WORDS else 0))
    if random_state is not None and "no-random" not in WORDS:
        torch.set_rng_state(random_state)
    random_state = None
    for x, y in islice(remaining, max(0, LAST * WINDOW - batches)):
        x = x + 0.1 * torch.randn_like(x) if "noise" in WORDS else x
        warm_up = min(1.0, (1 + batches - resumed_at * ("no-warm-up" in WORDS)) / 20)
        scaler.scale((model(x) - warm_up * y).square().mean()).backward()
        batches += 1
        if batches % WINDOW == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            parts["scheduler"].step()
            if average:
                average.update()
        if "best" in WORDS and batches == 2 and not rank:
            torch.save(net.state_dict(), "best.pt")
        if batches % (4 * WINDOW) == ("mid-window" in WORDS) and batches > 1 and "never" not in WORDS:
            save()
dist.barrier()
