"""Random DDP jobs that stock torch trains rightly. ``harmed`` says which of them end otherwise under some fixes."""

import contextlib
import random
import types

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from repro import fixes

WIDTH, STEPS = 4, 4


class Again(torch.autograd.Function):
    """A reentrant checkpoint that nothing gives away."""

    @staticmethod
    def forward(context, block, x):
        context.block, context.random = block, torch.get_rng_state()
        context.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(context, gradient):
        x = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad(), torch.random.fork_rng([]):
            torch.set_rng_state(context.random)
            context.block(x).backward(gradient)
        return None, x.grad


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Through(nn.Linear):
    def __init__(self, function):
        super().__init__(WIDTH, WIDTH)
        self.function = function

    def forward(self, x):
        return self.function(super().forward, x)


def attend(layer, x):
    query, key = layer(x).chunk(2, -1)
    return (query @ key.T).softmax(-1) @ x


LAYERS = {
    "linear": lambda: Through(lambda layer, x: layer(x).tanh()),
    "attention": lambda: Through(attend),
    "dropout": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3)),
    "batch_norm": lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "custom_function": lambda: Through(lambda layer, x: Reverse.apply(layer(x))),
    "transform": lambda: Through(lambda layer, x: torch.func.grad(lambda y: layer(y).sin().sum())(x)),
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())),
}
PLAIN_PATTERNS = ["two_forwards", "split", "penalty", "inputs", "two_heads", "hook_on_an_output"]
NEED_REENTRANCE = ("transform", "scripted")
CALLS = {
    "plain": lambda layer, x: layer(x),
    "non_reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    "by_hand": Again.apply,
}


def draw(seed, has_torchscript=True):
    """Each choice is narrowed to what stock torch allows beside the earlier ones."""
    pick = random.Random(seed).choice
    job = types.SimpleNamespace(seed=seed, mode=pick(["plain", "plain", "static_graph", "find_unused_parameters"]))
    plain, searches = job.mode == "plain", job.mode == "find_unused_parameters"
    job.pattern = pick(["one", "one", "probe_on_rank_0", *PLAIN_PATTERNS * plain])
    may_nest = not searches and job.pattern in ("one", "split", "probe_on_rank_0", "two_heads", "hook_on_an_output")
    job.layers = []
    for _ in range(pick([1, 2, 3])):
        kind = pick([name for name in LAYERS if has_torchscript or name != "scripted"])
        if job.pattern in ("two_forwards", "penalty") and kind in ("batch_norm", "spectral_norm"):
            kind = "linear"  # DDP's broadcast would overwrite a buffer that the first forward has saved
        call = pick(["plain", *["non_reentrant"] * (kind not in NEED_REENTRANCE), *["reentrant", "by_hand"] * may_nest])
        may_repeat = job.mode == "static_graph" or call in ("plain", "non_reentrant")
        job.layers.append((kind, call, pick([1, 2]) if may_repeat else 1))
    job.branch = pick(["always", *["never", "on_rank_0"] * (not plain), *["by_step"] * searches])
    job.output = pick(["tuple", "dict", *["object"] * plain])
    job.options = {"gradient_as_bucket_view": pick([False, True]), "bucket_cap_mb": pick([25, 1e-5])}
    job.hook = pick([None, None, "summing", "fp16", "builtin", "all_at_once"])
    job.window, job.no_sync = pick([1, 2, 3]), pick([False, True])
    job.optimizer, job.set_to_none = pick(["sgd", "adamw", "zero"]), pick([False, True])
    job.sparse = job.optimizer == "sgd" and job.hook is None and not job.options["gradient_as_bucket_view"]
    job.join = job.pattern not in ("split", "two_heads") and pick([False, False, True])
    job.masks, job.evaluates = pick([False, True]), pick([False, True])
    return job


class Model(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, self.layers = job, nn.ModuleList(LAYERS[kind]() for kind, _, _ in job.layers)
        self.stem, self.branch, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.table = nn.Embedding(WIDTH, WIDTH, sparse=job.sparse)

    def forward(self, x, branches):
        x = self.stem(x) * self.table(x.argmax(1))
        for layer, (_, call, repeats) in zip(self.layers, self.job.layers):
            for _ in range(repeats):
                x = CALLS[call](layer, x)
        if self.job.pattern == "split":  # as for a loss in chunks: the head's backward first, and then the rest
            self.cut = x, x.detach().requires_grad_()
            x = self.cut[1]
        if self.job.pattern == "two_heads":  # which share no part of the graph
            value, other = self.head(x), self.branch(x.detach())
        else:
            value, other = self.head(self.branch(x) if branches else x), x
        if self.job.output == "object":
            return types.SimpleNamespace(value=value, other=other)
        return {"value": value, "other": other} if self.job.output == "dict" else (value, other)


def register(ddp, hook):
    held = []

    def summing(_, bucket):
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    def all_at_once(_, bucket):
        held.append((bucket.buffer(), future := torch.futures.Future()))
        while held and bucket.is_last():
            buffer, promised = held.pop()
            dist.all_reduce(buffer.div_(dist.get_world_size()))
            promised.set_result(buffer)
        return future

    if hook == "builtin":
        ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    elif hook:
        hooks = {"summing": summing, "fp16": default_hooks.fp16_compress_hook, "all_at_once": all_at_once}
        ddp.register_comm_hook(None, hooks[hook])


def learn(job, network, model, branches):
    def forward(x):
        output = network(x, branches)
        return output if job.output == "tuple" else getattr(output, "__dict__", output).values()

    x = torch.randn(6, WIDTH, requires_grad=job.pattern == "penalty")
    output, other = forward(x)
    if job.pattern == "two_forwards":
        output = output + next(iter(forward(-x)))
    if job.pattern == "hook_on_an_output":
        other.register_hook(lambda gradient: gradient / 2)
    if job.pattern == "two_heads":
        other.cos().mean().backward()
    if job.pattern == "penalty":
        output = output + torch.autograd.grad(output.sum(), x, create_graph=True)[0]
    output.sin().mean().backward(inputs=list(model.parameters()) if job.pattern == "inputs" else None)
    if job.pattern == "split":
        model.cut[0].backward(model.cut[1].grad)


def halve(parameter):
    parameter.grad.div_(2)


def train(job):
    """Each step's gradients, and the state at the end."""
    torch.manual_seed(job.seed)
    model, rank, gradients = Model(job), dist.get_rank(), []
    torch.manual_seed(2 * job.seed + rank)
    ddp = DistributedDataParallel(model, **job.options, **({} if job.mode == "plain" else {job.mode: True}))
    register(ddp, job.hook)
    if job.masks:
        model.stem.weight.register_hook(lambda gradient: gradient * torch.eye(WIDTH))
    if job.masks and job.hook != "summing":  # in a split backward, it would halve what has been summed already
        model.stem.bias.register_post_accumulate_grad_hook(halve)
    optimizer = {
        "sgd": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
        "adamw": lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-3),  # a smaller eps magnifies rounding
        "zero": lambda weights: ZeroRedundancyOptimizer(weights, torch.optim.SGD, lr=0.1, weight_decay=0.1),
    }[job.optimizer](list(model.parameters()))
    with ddp.join(enable=job.join):
        for step in range(STEPS):
            branches = {"always": True, "never": False, "on_rank_0": rank == 0, "by_step": step % 2}[job.branch]
            may_skip = job.no_sync and (step or job.mode != "static_graph")
            for index in range(job.window):
                with ddp.no_sync() if may_skip and index < job.window - 1 else contextlib.nullcontext():
                    learn(job, ddp, model, branches)
            gradients.append(
                {name: p.grad.to_dense().clone() for name, p in model.named_parameters() if p.grad is not None}
            )
            optimizer.step()
            if job.pattern == "probe_on_rank_0" and rank == 0 and job.mode == "plain":  # as for a saliency map
                learn(job, model, model, True)
            optimizer.zero_grad(job.set_to_none)
            if job.evaluates:
                with torch.no_grad():
                    ddp(torch.randn(6, WIDTH), branches)
    return {"gradients": gradients, "state": model.state_dict()}


def tolerance(job):
    """With the search, each part of a backward is sent by itself, so a hook that sends fp16 rounds other numbers."""
    return {"rtol": 1e-2, "atol": 1e-3} if job.hook == "fp16" and job.pattern in ("split", "two_heads") else {}


def harmed(bugs, seeds, has_torchscript):
    jobs = [draw(seed, has_torchscript) for seed in seeds]
    wanted = list(map(train, jobs))
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, [result["gradients"] for result in wanted])
    torch.testing.assert_close(by_rank[0], by_rank[-1], msg=lambda text: f"a job is not healthy: {text}")
    fixes.apply(*bugs)
    for job, result in zip(jobs, wanted):
        try:
            torch.testing.assert_close(train(job), result, **tolerance(job))
        except Exception as error:
            raise AssertionError(f"{job}: {error}") from error
    return len(jobs)
