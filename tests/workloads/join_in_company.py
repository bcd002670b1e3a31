"""Trains under Join for two epochs, and compares each rank's weights with those of one device."""

import contextlib
import copy
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from repro import fixes

DEFAULTS = {
    **dict.fromkeys(("zero", "no_sync", "clip", "schedule", "scaler", "closure", "late", "branch", "split"), False),
    **dict.fromkeys(("zero_after", "early_step"), False),
    **dict.fromkeys(("by_all", "to_none"), True),
    "inputs": (2, 6, 4),  # micro-batches of each rank
    "window": 1,
    "hook": None,
    "ddp": {},
}
EPOCHS = 2


class Net(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.body, self.head = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), nn.Linear(3, 3)
        self.rare = nn.Linear(3, 3) if branch else None

    def forward(self, rank, micro):
        hidden = self.body(torch.randn(4, 2, 2, 2, generator=torch.Generator().manual_seed(100 * rank + micro)))
        hidden = hidden.flatten(1).tanh()
        if self.rare and (rank, micro % 2) == (0, 0):
            hidden = self.rare(hidden)
        return (self.head(hidden) - 1).square().mean()


def dividing_by(divisor):
    def hook(state, bucket):
        return dist.all_reduce(bucket.buffer().div_(divisor), async_op=True).get_future().then(lambda f: f.value()[0])

    return None, hook


def hook_of(name):
    if name == "power_sgd":  # it never compresses, or one device could not repeat it
        return powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=1000), powerSGD_hook.powerSGD_hook
    divisors = {"summing": 1, "averaging": dist.get_world_size(), "odd": 7}
    return dividing_by(divisors[name]) if name in divisors else (None, default_hooks.allreduce_hook)


def optimizers_of(net, case, sharded):
    parts = [net.body.parameters(), net.head.parameters()] if case.split else [net.parameters()]
    # Join never syncs the state of an optimizer that is not sharded, so momentum would part the ranks in epoch 2.
    options = {"lr": 0.1, "momentum": 0.9 * case.zero, "weight_decay": 0.1}
    if sharded:
        return [ZeroRedundancyOptimizer(list(part), torch.optim.SGD, **options) for part in parts]
    return [torch.optim.SGD(part, **options) for part in parts]


def epoch(net, optimizers, case, count, backward):
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0, enabled=case.scaler)
    for micro in range(count):
        if micro % case.window == 0 and not case.zero_after:
            net.zero_grad(case.to_none)
        last = (micro + 1) % case.window == 0
        overflow = float("inf") if case.scaler and micro == 4 else 1.0
        if case.closure:
            optimizers[0].step(lambda micro=micro: backward(micro, True, lambda loss: loss))
            continue
        backward(micro, last or not case.no_sync, lambda loss, overflow=overflow: scaler.scale(loss * overflow))
        if not last and not (case.early_step and micro == count - 1):
            continue
        if case.clip:
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        for optimizer in optimizers:
            if case.schedule:
                optimizer.param_groups[0]["lr"] = 0.1 / (1 + micro)
            scaler.step(optimizer)
        scaler.update()
        if case.zero_after:
            net.zero_grad(case.to_none)


def on_one_device(net, case):
    def backward(micro, sync, scale):
        ranks = [rank for rank, count in enumerate(case.inputs) if micro < count]
        divisor = 1 if case.hook == "summing" else len(case.inputs if case.by_all else ranks)
        scale(sum(net(rank, micro) for rank in ranks) / divisor).backward()

    optimizers = optimizers_of(net, case, sharded=False)
    for _ in range(EPOCHS):
        epoch(net, optimizers, case, max(case.inputs), backward)


def error_of(bugs, options):
    def backward(micro, sync, scale):
        with contextlib.nullcontext() if sync else ddp.no_sync():
            scale(ddp(dist.get_rank(), micro)).backward()

    case = SimpleNamespace(**{**DEFAULTS, **options})
    torch.manual_seed(0)
    net = Net(case.branch)
    alone = copy.deepcopy(net)
    on_one_device(alone, case)
    with contextlib.ExitStack() as stack:
        stack.enter_context(fixes.applied(*([] if case.late else bugs)))
        ddp = DistributedDataParallel(net, **{"find_unused_parameters": case.branch, **case.ddp})
        if case.hook:
            ddp.register_comm_hook(*hook_of(case.hook))
        optimizers = optimizers_of(net, case, case.zero)
        stack.enter_context(fixes.applied(*bugs))
        for _ in range(EPOCHS):
            with Join([ddp, *optimizers] if case.zero else [ddp], divide_by_initial_world_size=case.by_all):
                epoch(net, optimizers, case, case.inputs[dist.get_rank()], backward)
    with torch.no_grad():
        return max(float((a - b).abs().max()) for a, b in zip(net.parameters(), alone.parameters()))
