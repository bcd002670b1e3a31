"""Fix for join-unused-zero-gradient.

A rank that has joined all-reduces its map of used parameters in place, and never clears it. So it goes on reporting
what was used before, and a layer that nobody uses gets a gradient of zero. Here it reports nothing.

static_graph settles for good what is used, in C++. There the zeros are taken away again after each backward.

Upstream: no report found.
Versions: torch 1.11 and later.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .shared.patching import Cure, Patches, apply_and_undo

_static_uses: weakref.WeakKeyDictionary[Any, _StaticUse] = weakref.WeakKeyDictionary()  # by wrapper


def _send_an_empty_map(original: Callable[..., None], ddp: Any) -> None:
    with Patches() as patches:  # a new map, as DDP never waits for the last all-reduce to finish writing the old one
        if not ddp.static_graph:
            patches.around(dist.Reducer, "_get_local_used_map", lambda get, reducer: torch.zeros_like(get(reducer)))
        original(ddp)


def _keep_the_same_gradients(original: Callable[..., None], ddp: Any, is_last_joiner: bool) -> None:
    """zero_grad() may keep zeros, which weight decay acts on. So a gradient that a rank has missed is not left None."""
    original(ddp, is_last_joiner)
    if not ddp.find_unused_parameters:
        return
    parameters = [p for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
    held = [is_last_joiner and parameter.grad is not None and not parameter.grad.is_sparse for parameter in parameters]
    holders = torch.tensor(held, dtype=torch.int32, device=ddp.device)
    dist.all_reduce(holders, group=ddp.process_group)
    for parameter, count in zip(parameters, holders.tolist()):
        if count and parameter.grad is None and not is_last_joiner:
            parameter.grad = torch.zeros_like(parameter)


@Cure
def report_nothing_as_used(patches: Patches) -> None:
    if not hasattr(dist.Reducer, "_get_local_used_map"):
        raise RuntimeError(f"torch {torch.__version__} is older than 1.11. Upgrade, or give all ranks equal inputs.")
    patches.around(DistributedDataParallel, "_match_unused_params_allreduce", _send_an_empty_map)
    patches.around(DistributedDataParallel, "_sync_final_model", _keep_the_same_gradients)


class _StaticUse:
    """Which parameters of a static graph a rank that still trains is using."""

    def __init__(self, ddp: Any) -> None:
        self.parameters = [parameter for parameter in ddp.module.parameters() if parameter.requires_grad]
        self.reached: set[int] = set()
        self.users: Any = None
        self.work: Any = None
        for index, parameter in enumerate(self.parameters):
            hook = parameter.register_hook(functools.partial(self.on_gradient, index))
            drop_zeros_of_a_static_graph.patches.callback(hook.remove)

    def count_users(self, ddp: Any, trains: bool) -> None:
        # Until this rank has seen a backward, it may be using any.
        uses = [trains and (index in self.reached or not self.reached) for index in range(len(self.parameters))]
        self.users = torch.tensor(uses, dtype=torch.int32, device=ddp.device)
        self.work = dist.all_reduce(self.users, group=ddp.process_group, async_op=True)

    def on_gradient(self, index: int, gradient: Any) -> None:
        if gradient is not None:
            self.reached.add(index)
        self.work.wait()
        unused = [self.parameters[each] for each in (self.users == 0).nonzero().flatten().tolist()]
        unset = [parameter for parameter in unused if parameter.grad is None]
        if unset:  # queued twice, to come after the reducer's callback, which writes the zeros
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(lambda: _drop_zero_gradients(unset)))


def _drop_zero_gradients(parameters: list[Any]) -> None:
    for parameter in parameters:
        if parameter.grad is not None and not parameter.grad.any():
            parameter.grad = None


def _count_static_users(original: Callable[..., Any], ddp: Any, is_joined_rank: bool) -> Any:
    """Under Join, every rank comes here once for each forward, whether it trains or not."""
    answer = original(ddp, is_joined_rank)
    if ddp.static_graph:
        if ddp not in _static_uses:
            _static_uses[ddp] = _StaticUse(ddp)
        _static_uses[ddp].count_users(ddp, not is_joined_rank)
    return answer


@Cure
def drop_zeros_of_a_static_graph(patches: Patches) -> None:
    patches.callback(_static_uses.clear)
    patches.around(DistributedDataParallel, "_check_global_requires_backward_grad_sync", _count_static_users)


apply, undo = apply_and_undo("join-unused-zero-gradient", report_nothing_as_used, drop_zeros_of_a_static_graph)
