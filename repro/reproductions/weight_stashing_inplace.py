"""A pipeline that stashes weights fails with "modified by an inplace operation" from torch 1.5.

https://github.com/hku-systems/vpipe/issues/3
Run: python weight_stashing_inplace.py [VARIANT]. It starts one process a stage, and needs no GPU.
"""

from __future__ import annotations

import argparse
import collections
import copy
import os
import sys
import tempfile
import traceback
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

WORLD_SIZE = 3
NEEDS = ("torch>=1.4",)
VARIANTS = {
    "report": {
        "expect": "crash",
        "why": "A stage steps its optimizer, then restores the stash with load_state_dict, between a micro-batch's "
        "forward and its backward. Each bumps the version of the weights that autograd saved.",
    },
    "swap-data": {
        "expect": "mismatch",
        "on": "torch",
        "why": "p.data = stash, with updates through p.data, escapes the version check. But autograd saved a view of "
        "the former storage, which by now holds newer weights.",
    },
    "copy-into-data": {
        "expect": "match",
        "why": "p.data.copy_(stash) escapes the check too, and puts the old values where autograd reads them. "
        "It is right, but nothing would tell you of a missed restore.",
    },
}
MICRO_BATCHES, ROWS, WIDTH = 6, 4, 8


def build(rank: int | None) -> Any:
    torch.manual_seed(0)
    stages = [
        nn.Sequential(nn.Linear(WIDTH, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, WIDTH))
        for _ in range(WORLD_SIZE)
    ]
    return nn.Sequential(collections.OrderedDict((f"stage{s}", m) for s, m in enumerate(stages) if rank in (s, None)))


def data(device: Any) -> tuple[Any, Any]:
    rows = torch.randn(2, MICRO_BATCHES, ROWS, WIDTH, generator=torch.Generator().manual_seed(1)).to(device)
    return rows[0], rows[1]


class UncheckedSGD(torch.optim.Optimizer):
    """Updates through .data, as torch 1.4 did, which leaves the version counter alone."""

    def __init__(self, parameters: Any, lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    def step(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data.sub_(group["lr"] * parameter.grad)


def load(stage: Any, weights: dict[str, Any], variant: str) -> None:
    if variant == "report":
        stage.load_state_dict(weights)
        return
    for name, parameter in stage.named_parameters():
        if variant == "swap-data":
            parameter.data = weights[name]
        else:
            parameter.data.copy_(weights[name])


def train(stage: Any, variant: str, rank: int, device: Any) -> None:
    """One forward, one backward, one step, with a micro-batch in flight for each later stage."""
    inputs, targets = data(device)
    optimizer = (torch.optim.SGD if variant == "report" else UncheckedSGD)(stage.parameters(), lr=0.1)
    # A broadcast in a group of two is a send that every backend has. One group a direction, so neither blocks.
    pairs = [(s, s + 1) for s in range(WORLD_SIZE - 1)]
    links = {ends: dist.new_group(list(pair)) for pair in pairs for ends in (pair, pair[::-1])}
    first, last, sent = rank == 0, rank == WORLD_SIZE - 1, []
    in_flight: collections.deque[Any] = collections.deque()

    def send(tensor: Any, to: int) -> None:
        sent.append(dist.broadcast(tensor.detach().clone(), rank, links[rank, to], async_op=True))

    def receive(source: int) -> Any:
        tensor = torch.empty(ROWS, WIDTH, device=device)
        dist.broadcast(tensor, source, links[source, rank])
        return tensor

    def forward(index: int) -> None:
        x = inputs[index] if first else receive(rank - 1).requires_grad_()
        y = stage(x)
        if not last:
            send(y, rank + 1)
        in_flight.append((x, mse_loss(y, targets[index]) if last else y, copy.deepcopy(stage.state_dict())))

    def backward() -> None:
        x, y, stash = in_flight.popleft()
        latest = stage.state_dict() if variant == "swap-data" else copy.deepcopy(stage.state_dict())
        optimizer.zero_grad()
        if not last:  # the last stage's weights have not moved since the forward
            load(stage, stash, variant)
        y.backward(None if last else receive(rank + 1))
        if not first:
            send(x.grad, rank - 1)
        load(stage, latest, variant)
        optimizer.step()

    for index in range(MICRO_BATCHES):
        forward(index)
        if len(in_flight) == WORLD_SIZE - rank:
            backward()
    while in_flight:
        backward()
    for work in sent:
        work.wait()


def reference(model: Any, variant: str, device: Any) -> None:
    """Each micro-batch goes through frozen copies of the weight versions that the pipeline gave it."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    versions = []
    for index, (x, target) in enumerate(zip(*data(device))):
        versions.append(copy.deepcopy(model))
        then = nn.Sequential(*(versions[max(0, index - (WORLD_SIZE - 1 - s))][s] for s in range(WORLD_SIZE)))
        gradients = torch.autograd.grad(mse_loss(then(x), target), list(then.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients):
            parameter.grad = gradient
        optimizer.step()


def worker(rank: int, variant: str, store: str) -> None:
    on_gpus = torch.cuda.device_count() >= WORLD_SIZE
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo", f"file://{store}", rank=rank, world_size=WORLD_SIZE)
    model, single = build(rank).to(device), build(None).to(device)
    try:
        train(model, variant, rank, device)
    except Exception:
        traceback.print_exc()  # spawn may report only a peer's lost connection
        raise
    reference(single, variant, device)
    wanted = single.state_dict()
    gap = sum(float((w.cpu() - wanted[name].cpu()).abs().max()) for name, w in model.state_dict().items())
    print(f"rank {rank}: {'match' if gap < 1e-5 else 'mismatch'}, weights are {gap:.1e} from one device", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(0 if gap < 1e-5 else 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", nargs="?", choices=VARIANTS, default=next(iter(VARIANTS)))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (parser.parse_args().variant, f"{folder}/store"), WORLD_SIZE)
