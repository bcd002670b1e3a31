"""DDP training beside features that the matrix lacks. ``run`` returns a rank's worst distance from one device."""

import contextlib
import copy
import types

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import backward  # by name, before any fix
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from repro import fixes


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.branch, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x: torch.Tensor, branches: bool):
        x = self.trunk(x).tanh()
        return self.head(self.branch(x) if branches else x)


class Checkpointed(Model):
    def forward(self, x, branches):
        x = self.trunk(x).tanh()
        return checkpoint(self.head, self.branch(x) if branches else x, use_reentrant=True)


class CheckpointedTwice(Model):
    def forward(self, x, branches):
        return checkpoint(self.head, Checkpointed.forward(self, x, branches), use_reentrant=True)


class Opaque(Model):
    def forward(self, x, branches):
        return types.SimpleNamespace(value=super().forward(x, branches))


class Sparse(Model):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4, sparse=True)

    def forward(self, x, branches):
        return super().forward(x + self.table(x.argmax(1)) if branches else x, branches)


class OwnWrapper(DistributedDataParallel):
    def __init__(self, label, network, options):
        super().__init__(network, **options)

    def forward(self, x, branches):
        return super().forward(x, branches=branches)


def summing(_, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


def register(ddp, hook):
    if hook == "summing":
        ddp.register_comm_hook(None, summing)
    elif hook == "fp16":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook == "builtin":
        ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    elif hook == "power_sgd":  # at full rank, so that it loses nothing
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2, min_compression_rate=0.1)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif hook == "post_local_sgd":  # one sync too many would end the global averaging in the last step
        state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=4)
        ddp.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)


MODELS = {"checkpointed": Checkpointed, "checkpointed_twice": CheckpointedTwice, "opaque": Opaque, "sparse": Sparse}
BRANCHES = {
    "always": lambda step, rank, last: True,
    "never": lambda step, rank, last: False,
    "on_rank_0": lambda step, rank, last: rank == 0,
    "unsynced": lambda step, rank, last: not last,
    "unsynced_later": lambda step, rank, last: step > 0 and not last,
    "at_first": lambda step, rank, last: step == 0,
    "later": lambda step, rank, last: step > 0,
}


def learn(network, step, rank, index, branches, pattern):
    def forward(seed, branches):
        x = torch.randn(6, 4, generator=torch.Generator().manual_seed(1000 * seed + 100 * step + 10 * rank + index))
        output = network(x.requires_grad_(pattern == "penalty"), branches)
        if pattern == "penalty":
            return output + torch.autograd.grad(output.sum(), x, create_graph=True)[0]
        return getattr(output, "value", output)

    output = forward(0, branches)
    if pattern == "two_forwards":
        output = output + forward(1, False)
    if pattern == "two_backwards":
        backward(output.sin().mean(), retain_graph=True)
    inputs = getattr(network, "module", network).head.parameters() if pattern == "inputs" else None
    backward(output.square().mean(), inputs=inputs and list(inputs))


def dense(tensor):
    return tensor.to_dense() if tensor.is_sparse else tensor


def distance(model, alone, divisor):
    worst = 0.0
    for (name, ours), theirs in zip(model.named_parameters(), alone.parameters()):
        assert (ours.grad is None) == (theirs.grad is None), name
        if ours.grad is not None:
            wanted = dense(theirs.grad) / divisor
            worst = max(worst, float((dense(ours.grad) - wanted).norm() / wanted.norm()))
        ours.grad = theirs.grad = None
    return worst


def run(
    bugs,
    windows=((2, 2),) * 4,  # for each step, each rank's micro-batches
    model="plain",
    branch="always",
    pattern="plain",
    hook=None,
    wrapper="plain",
    applied="first",
    evaluates=False,
    **options,
):
    torch.manual_seed(0)
    rank, network = dist.get_rank(), MODELS.get(model, Model)()
    alone = copy.deepcopy(network)
    if model == "scripted":
        network = torch.jit.script(network)
    elif model == "compiled":
        network = torch.compile(network, backend="aot_eager")
    if wrapper == "own_group":
        options["process_group"] = dist.new_group()
    if applied == "first":
        fixes.apply(*bugs)
    ddp = OwnWrapper("", network, options) if wrapper == "subclass" else DistributedDataParallel(network, **options)
    register(ddp, hook)
    if applied == "wrapped":
        fixes.apply(*bugs)
    worst = 0.0
    with ddp.join(enable=wrapper == "join"):
        for step, window in enumerate(windows):
            if step == 1 and applied == "mid_run":
                fixes.apply(*bugs)
            if step == 1 and wrapper == "copied":
                ddp = copy.deepcopy(ddp)
            if not window[rank]:
                break
            if evaluates:
                with torch.no_grad():
                    ddp(torch.ones(1, 4), True)
            call = torch.compile(ddp, backend="aot_eager") if wrapper == "compiled" else ddp
            for each, length in enumerate(window):
                for index in range(length):
                    last = index == length - 1
                    batch = step, each, index, BRANCHES[branch](step, each, last), pattern
                    learn(alone, *batch)
                    if each == rank:
                        with contextlib.nullcontext() if last else ddp.no_sync():
                            learn(call, *batch)
            worst = max(worst, distance(ddp.module, alone, 1 if hook == "summing" else len(window)))
            assert worst < (1e-2 if hook in ("fp16", "power_sgd") else 1e-5), f"step {step + 1} is off by {worst:.2f}"
    return worst
