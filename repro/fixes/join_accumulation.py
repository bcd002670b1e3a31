"""Fix for join-accumulation.

DDP averages the whole of .grad in each synced backward. That keeps what earlier ones have accumulated only if every
rank sends it, and a rank that has joined sends zeros. So it sends what it would hold had it trained on with a loss
of zero: the earlier average, which a rank that still trains hands over, or its own .grad if it ran out under no_sync.
When the block ends, it takes on the others' .grad, as it has missed their zero_grad().

Assumes, and raises before the update otherwise: with divide_by_initial_world_size=False, no rank runs out between
an unsynced backward and the next synced one, where no divisor is right. Gradients that were accumulated under no_sync
are taken to be discarded all together or not at all.

Upstream: no report found.
Versions: torch 2.1 and later.
Cost: under Join, a small all-reduce for each forward and a Python hook for each parameter. While a rank has joined,
a copy and a broadcast of the gradients for each synced backward that adds to an earlier one.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

_originals: dict[tuple[Any, str], Any] = {}
_windows: weakref.WeakKeyDictionary[Any, _Window] = weakref.WeakKeyDictionary()  # by reducer


def _is_empty(gradient: Any) -> bool:
    return gradient is None or not (gradient._values() if gradient.is_sparse else gradient).any()


class _Window:
    """One wrapper's backwards since its last sync. Parameters are known by their index in the reducer."""

    def __init__(self, ddp: Any) -> None:
        self.group, self.device = ddp.process_group, ddp.device
        self.parameters = ddp._build_params_for_reducer()[0]
        self.forwards = self.began = self.last_backward = 0  # the last two as counts of forwards, which all ranks share
        self.leader: int | None = None  # a rank that still trains, once another has joined
        self.syncs = self.hands_over = self.imitates = False
        self.average: dict[int, Any] = {}  # what all ranks held when the window began
        self.unsynced: set[int] = set()  # what backwards under no_sync have reached
        self.sent: set[int] = set()  # those of them that a rank which has joined has just sent
        self.in_unsynced_backward = False
        self.divisor = 1
        self.hooks = []
        for index, parameter in enumerate(self.parameters):
            with torch.enable_grad():  # unlike a tensor's hook, the accumulator's does not run for autograd.grad()
                accumulator = parameter.expand_as(parameter).grad_fn.next_functions[0][0]
            self.hooks.append(accumulator.register_prehook(functools.partial(self.before_gradient, index)))

    def elect(self, trains: bool) -> None:
        table = torch.zeros(self.group.size(), device=self.device)
        table[self.group.rank()] = float(trains)
        dist.all_reduce(table, group=self.group)
        self.leader = None if table.all() else dist.get_global_rank(self.group, int(table.argmax()))

    def before_gradient(self, index: int, gradients: Any) -> None:
        if self.last_backward != self.forwards:
            self.last_backward, self.in_unsynced_backward = self.forwards, not self.syncs
            self.review()
            if self.syncs:
                if self.leader is not None and self.hands_over:
                    self.hand_over()
                self.syncs, self.average, self.unsynced = False, {}, set()
        if self.in_unsynced_backward:
            self.unsynced.add(index)

    def review(self) -> None:
        """See what the script has kept of the gradients since the last backward."""
        if all(_is_empty(self.parameters[index].grad) for index in self.unsynced):
            self.began, self.average, self.unsynced = self.forwards, {}, set()
            for index, parameter in enumerate(self.parameters) if self.leader is not None else ():
                if not _is_empty(parameter.grad):
                    self.average[index] = parameter.grad.detach().clone()
        for index in list(self.average):
            if _is_empty(self.parameters[index].grad):
                del self.average[index]

    def hand_over(self) -> dict[int, Any]:
        """Returns the leader's average. Forgets what this rank left unsynced, if the leader has discarded its own."""
        leads = dist.get_rank() == self.leader
        sparse_or_none = {index: value.cpu() if value.is_sparse else None for index, value in self.average.items()}
        message: list[Any] = [self.began, sparse_or_none]
        dist.broadcast_object_list(message, self.leader, self.group, self.device)
        began, average = message
        for index, sparse in average.items():
            parameter = self.parameters[index]
            if sparse is None:
                average[index] = self.average[index].contiguous() if leads else parameter.new_empty(parameter.shape)
                dist.broadcast(average[index], self.leader, self.group)
            else:
                average[index] = sparse.to(parameter.device)
        if self.last_backward < began:
            self.unsynced = set()
        return average

    def share(self) -> dict[int, Any]:
        """What a rank that has joined adds to a synced backward, by the id of each parameter."""
        gradients = self.hand_over() if self.hands_over else {}
        if self.unsynced and not self.hands_over:
            raise RuntimeError(
                "join-accumulation: this rank ran out of inputs with gradients from no_sync() that would be lost. "
                "Give every rank whole windows, or keep divide_by_initial_world_size=True."
            )
        if self.unsynced:
            gradients = {index: parameter.grad for index, parameter in enumerate(self.parameters)}
        self.sent, self.unsynced = self.unsynced, set()
        return {id(self.parameters[index]): gradient for index, gradient in gradients.items()}


def _window(ddp: Any) -> _Window:
    if ddp.reducer not in _windows:
        _windows[ddp.reducer] = _Window(ddp)
    return _windows[ddp.reducer]


def _forward(original: Callable[..., Any], ddp: Any, is_joined_rank: bool) -> Any:
    """Under Join, every rank comes here once for each forward, whether it trains or not."""
    answer, window = original(ddp, is_joined_rank), _window(ddp)
    window.forwards += 1
    window.elect(not is_joined_rank)
    window.hands_over = ddp._divide_by_initial_world_size  # the other divisor leaves the average as it is
    if is_joined_rank:
        window.imitates = answer
        # Without a hook, the reducer divides as it fills a bucket.
        window.divisor = 1 if ddp._get_ddp_logging_data().get("comm_hook") else window.group.size()
    elif ddp.require_backward_grad_sync and torch.is_grad_enabled():
        window.syncs = True
    return answer


def _fill_buckets(original: Callable[..., Any], reducer: Any) -> Any:
    buckets, window = original(reducer), _windows.get(reducer)
    if window is None or not window.imitates:
        return buckets
    window.imitates, gradients = False, window.share()
    for bucket in buckets:
        offset = 0
        for parameter in bucket.parameters():
            gradient = gradients.get(id(parameter))
            if gradient is not None and gradient.is_sparse:
                bucket.set_buffer(gradient.detach() / window.divisor)
            elif gradient is not None:
                # A bucket keeps each gradient in its parameter's memory format.
                slot = bucket.buffer().as_strided(parameter.shape, torch.empty_like(parameter).stride(), offset)
                slot.copy_(gradient.detach() / window.divisor)
            offset += parameter.numel()
    return buckets


def _imitate_search(original: Callable[..., None], ddp: Any) -> None:
    """A parameter that only this rank used, under no_sync, is not unused."""
    window = _window(ddp)
    if not window.sent:
        return original(ddp)
    used = torch.zeros_like(ddp.reducer._get_local_used_map().zero_())
    used[sorted(window.sent)] = 1
    dist.all_reduce(used, group=ddp.process_group)


def _leave_join(original: Callable[..., None], ddp: Any, is_last_joiner: bool) -> None:
    original(ddp, is_last_joiner)
    window = _window(ddp)
    window.elect(is_last_joiner)
    if window.leader is None:
        return
    window.forwards += 1
    if is_last_joiner:
        window.review()
    average = window.hand_over()
    if not is_last_joiner and not window.unsynced:
        for index, parameter in enumerate(window.parameters):
            gradient = average.get(index)
            dense = gradient is not None and not gradient.is_sparse
            parameter.grad = torch.empty_like(parameter).copy_(gradient) if dense else gradient
    window.average, window.leader = {}, None


def _patch(owner: Any, name: str, patch: Callable[..., Any]) -> None:
    _originals[owner, name], original = vars(owner)[name], getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: patch(original, *args, **kwargs)))


def apply() -> None:
    if _originals:
        return
    if not hasattr(DistributedDataParallel, "_pre_forward"):
        raise RuntimeError(f"torch {torch.__version__} is older than 2.1. Upgrade, or accumulate under no_sync().")
    _patch(DistributedDataParallel, "_check_global_requires_backward_grad_sync", _forward)
    _patch(DistributedDataParallel, "_match_unused_params_allreduce", _imitate_search)
    _patch(DistributedDataParallel, "_sync_final_model", _leave_join)
    _patch(dist.Reducer, "_get_zeros_like_grad_buckets", _fill_buckets)


def undo() -> None:
    for window in _windows.values():
        for hook in window.hooks:
            hook.remove()
    _windows.clear()
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)
