"""Trains under Join for several epochs, and compares each rank's gradients and weights with those of one device."""

import contextlib
import functools
import math
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler

from repro import fixes

DEFAULTS = {
    **dict.fromkeys(("zero", "no_sync", "clip", "scaler", "closure", "branch", "split", "early_step"), False),
    **dict.fromkeys(("by_all", "to_none"), True),
    "inputs": (2, 6, 4),  # micro-batches of each rank in the first epoch
    "then": None,  # those of the later epochs, if they are not one more of the same
    "window": 1,
    "zero_grad": "before",  # the forward, or "between" it and the backward, or "after" the step
    "head_window": None,  # with split, the head's gradients are cleared this often, and the others' once a window
    "optimizer": "sgd",
    "schedule": None,
    "late": False,  # the fixes are applied when everything is built, or "after a forward"
    "group": None,  # the ranks that train, in a process group of their own
    "leftovers": False,  # whether the gradients that an epoch leaves behind are compared too
    "hook": None,
    "ddp": {},
}
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {}),
    "momentum": (torch.optim.SGD, {"momentum": 0.9, "foreach": True}),
    "adam": (torch.optim.AdamW, {}),
    "fused": (torch.optim.AdamW, {"fused": True}),
}
SCHEDULERS = {
    "lambda": lambda optimizer: [lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))],
    "sequential": lambda optimizer: [
        lr_scheduler.SequentialLR(
            optimizer, [lr_scheduler.LinearLR(optimizer, 0.1, 1, 3), lr_scheduler.LinearLR(optimizer, 1, 0.1, 9)], [3]
        )
    ],
    "twins": lambda optimizer: [lr_scheduler.StepLR(optimizer, size, 0.7) for size in (2, 3)],
    "plateau": lambda optimizer: [lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2)],
    # Each rank watches a loss of its own, which never stalls.
    "own_plateau": lambda optimizer: [lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)],
    "per_epoch": lambda optimizer: [lr_scheduler.ExponentialLR(optimizer, 0.5)],
}


class Net(nn.Module):
    def __init__(self, branch):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), nn.Linear(3, 3)
        self.rare, self.branch = nn.Linear(3, 3) if branch else None, branch
        self.double()

    def forward(self, rank, micro):
        rows = torch.randn(4, 2, 2, 2, generator=torch.Generator().manual_seed(100 * rank + micro))
        hidden = self.body(rows.double()).flatten(1).tanh()
        uses = {True: rank == 0 and micro % 2 == 0, "rank 0": rank == 0, "odd": micro % 2, "late": micro == 3}
        if uses.get(self.branch):
            hidden = self.rare(hidden)
        return (self.head(hidden) - 1).square().mean()


def dividing_by(divisor, group):
    def hook(state, bucket):
        work = dist.all_reduce(bucket.buffer().div_(divisor), group=group, async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    return None, hook


def hook_of(name, group):
    if name == "power_sgd":  # it never compresses, or one device could not repeat it
        return powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=1000), powerSGD_hook.powerSGD_hook
    divisors = {"summing": 1, "averaging": dist.get_world_size(group), "odd": 7}
    return dividing_by(divisors[name], group) if name in divisors else (group, default_hooks.allreduce_hook)


class Loop:
    """The training script, which is the same on a rank and on one device. ``seen`` is what it held at each step."""

    def __init__(self, case, shard=None):
        self.case, self.net, self.seen = case, Net(case.branch), {}
        self.parts = [self.net.body, self.net.head] if case.split else [self.net]
        kind, options = OPTIMIZERS[case.optimizer]
        self.rate, self.rates = torch.tensor(0.1), torch.linspace(0.1, 0.01, 9)
        options = {"lr": self.rate if case.schedule == "tensor" else 0.1, "weight_decay": 0.1, **options}
        build = functools.partial(shard, optimizer_class=kind) if shard else kind
        self.optimizers = [build(list(part.parameters()), **options) for part in self.parts]
        self.schedulers = []
        for optimizer in self.optimizers if case.schedule in SCHEDULERS else ():
            self.schedulers += SCHEDULERS[case.schedule](optimizer)
        scaler = functools.partial(torch.amp.GradScaler, "cpu", 8.0, growth_interval=3, enabled=bool(case.scaler))
        self.scalers = [scaler() for _ in range(2 if case.scaler == "twins" else 1)]

    def note(self, moment, gradients=True):
        tensors = [*self.net.parameters(), *(parameter.grad for parameter in self.net.parameters() if gradients)]
        self.seen[moment] = [None if tensor is None else tensor.detach().clone() for tensor in tensors]

    def zero_grad(self, place, micro):
        for part in self.parts if self.case.split and place == self.case.zero_grad else ():
            if micro % (self.case.head_window or self.case.window if part is self.net.head else self.case.window) == 0:
                part.zero_grad(self.case.to_none)
        if not self.case.split and place == self.case.zero_grad and micro % self.case.window == 0:
            self.net.zero_grad(self.case.to_none)

    def backward(self, forward, micro, scaler):
        with forward(micro, (micro + 1) % self.case.window == 0 or not self.case.no_sync) as loss:
            self.zero_grad("between", micro)
            scaler.scale(loss * (math.inf if self.case.scaler and micro == 3 else 1.0)).backward()

    def step(self, micro, scaler):
        if self.case.clip:
            nn.utils.clip_grad_norm_(self.net.parameters(), 0.1)
        for optimizer in self.optimizers:
            if self.case.schedule == "by_hand":
                optimizer.param_groups[0]["lr"] *= 0.8
            if self.case.schedule == "table":
                optimizer.param_groups[0]["lr"] = self.rates[micro]
            scaler.step(optimizer)
        scaler.update()
        self.rate.mul_(0.8)
        for scheduler in self.schedulers if self.case.schedule not in ("per_epoch", "own_plateau") else ():
            scheduler.step(*([1.0] if self.case.schedule == "plateau" else []))

    def epoch(self, number, count, forward):
        for micro in range(count):
            scaler = self.scalers[micro // self.case.window % len(self.scalers)]
            self.zero_grad("before", micro)
            if self.case.closure:
                self.optimizers[0].step(functools.partial(self.backward, forward, micro, scaler))
            else:
                self.backward(forward, micro, scaler)
                if (micro + 1) % self.case.window and not (self.case.early_step and micro == count - 1):
                    continue
                self.step(micro, scaler)
            self.note((number, micro))
            self.zero_grad("after", micro + 1)

    def run(self, count_of, forward, block, own_loss=0):
        later = [self.case.inputs] if self.case.then is None else self.case.then
        for number, inputs in enumerate([self.case.inputs, *later]):
            with block():
                self.epoch(number, count_of(inputs), functools.partial(forward, inputs))
            self.note((number, "end"), gradients=False)
            if self.case.leftovers:
                self.note((number, "leftovers"))
            for scheduler in self.schedulers if self.case.schedule in ("per_epoch", "own_plateau") else ():
                scheduler.step(*([own_loss + 1 / (1 + number)] if self.case.schedule == "own_plateau" else []))
        return self.seen


def case_of(options):
    return SimpleNamespace(**{**DEFAULTS, **options})


def on_one_device(options):
    def forward(inputs, micro, sync):
        ranks = [rank for rank, count in enumerate(inputs) if micro < count]
        divisor = 1 if loop.case.hook == "summing" else len(inputs if loop.case.by_all else ranks)
        return contextlib.nullcontext(sum(loop.net(rank, micro) for rank in ranks) / divisor)

    loop = Loop(case_of(options))
    return loop.run(max, forward, contextlib.nullcontext)


def on_the_ranks(bugs, options):
    @contextlib.contextmanager
    def forward(inputs, micro, sync):
        with contextlib.nullcontext() if sync else ddp.no_sync():
            yield ddp(rank, micro)

    case = case_of(options)
    group = case.group and dist.new_group(case.group)
    rank = dist.get_rank(group)
    if rank < 0:
        return {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(fixes.applied(*([] if case.late else bugs)))
        loop = Loop(case, case.zero and functools.partial(ZeroRedundancyOptimizer, process_group=group))
        searches = bool(case.branch) and not case.ddp.get("static_graph")
        ddp = DistributedDataParallel(loop.net, process_group=group, find_unused_parameters=searches, **case.ddp)
        if case.hook:
            ddp.register_comm_hook(*hook_of(case.hook, group))
        if case.late == "after a forward":
            with torch.no_grad():
                ddp(rank, 0)
        stack.enter_context(fixes.applied(*bugs))
        joinables = [ddp, *loop.optimizers] if case.zero else [ddp]
        join = Join(joinables, divide_by_initial_world_size=case.by_all)
        if ddp.find_unused_parameters:
            # Until its first sync, a reducer's map is uninitialised memory. A rank that joins by then sends it, so
            # that without join-unused-zero-gradient a job would not give the same result twice.
            ddp.reducer._get_local_used_map().zero_()
        return loop.run(lambda inputs: inputs[rank], forward, lambda: join, own_loss=-rank)


def gap(seen, wanted):
    """The largest difference at the moments that were seen. It is infinite where only one gradient is None."""
    worst = 0.0
    for moment, tensors in seen.items():
        for ours, theirs in zip(tensors, wanted[moment], strict=True):
            if ours is None or theirs is None:
                worst = worst if ours is theirs else math.inf
            else:  # an overflow that the scaler skips is the same, whether it shows as inf or as nan
                worst = max(worst, float((ours.nan_to_num(9, 9, 9) - theirs.nan_to_num(9, 9, 9)).abs().max()))
    return worst


def error_of(bugs, options):
    return gap(on_the_ranks(bugs, options), on_one_device(options))


def state_of_a_local_layer(bugs):
    """Each rank trains a layer of its own, with its own scaler. One more is in the model, and DDP ignores it."""
    rank, net, probe = dist.get_rank(), Net("rank 0"), nn.Linear(1, 1)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["head.weight", "head.bias"])
    with fixes.applied(*bugs):
        ddp, optimizer = DistributedDataParallel(net), torch.optim.Adam(net.parameters())
        own, scaler = torch.optim.Adam(probe.parameters()), torch.amp.GradScaler("cpu", 8.0, growth_interval=1)
        scheduler = lr_scheduler.StepLR(own, 1)
        with ddp.join():
            for micro in range(1 + rank):
                ddp(0, micro).backward()
                optimizer.step()
                scaler.scale(probe(torch.ones(1))).backward()
                scaler.step(own)
                scaler.update()
                scheduler.step()
    steps = [optimizer.state[net.body.bias], optimizer.state[net.head.bias], own.state[probe.bias]]
    return [*(int(state["step"]) for state in steps), scheduler.last_epoch, math.log2(scaler.get_scale() / 8)]
