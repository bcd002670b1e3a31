"""Fix for join-accumulation.

DDP averages the whole of .grad in each synced backward. That keeps what earlier ones have accumulated only if every
rank sends it, and a rank that has joined sends zeros. So that rank keeps the .grad that it would hold had it trained on
with a loss of zero, and sends that. It runs no zero_grad(), so a rank that trains tells it what the script has kept.

Upstream: no report found.
Versions: torch 2.1 and later.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .shared.engine import accumulator_of
from .shared.join_broadcast import broadcast_from
from .shared.join_ranks import JoinPoll, require_torch_for_join
from .shared.patching import Cure, Patches, apply_and_undo
from .shared.wrappers import comm_hook_of, marking_ready, trainable_as_it_was_wrapped

_join_windows: weakref.WeakKeyDictionary[Any, _JoinWindow] = weakref.WeakKeyDictionary()  # by reducer


def _has_values(gradient: Any) -> bool:
    return gradient is not None and bool((gradient._values() if gradient.is_sparse else gradient).any())


class _JoinWindow:
    """One wrapper's backwards since its last sync. Parameters go by their index, and time by the count of forwards."""

    def __init__(self, ddp: Any) -> None:
        self.ddp, self.parameters = weakref.proxy(ddp), ddp._build_params_for_reducer()[0]
        self.poll: JoinPoll | None = None
        self.now = self.last_backward = 0
        self.will_sync = self.syncs = False  # of the next backward, and of the last
        self.unsynced: dict[int, bool] = {}  # what backwards under no_sync have reached, and whether with any value
        self.cleared_at: dict[int, int] = {}  # when the script last threw that away
        self.common: dict[int, Any] = {}  # .grad without this rank's unsynced part
        self.sent_used_map = False
        self.hooks = []
        for index, parameter in enumerate(self.parameters):
            self.hooks.append(accumulator_of(parameter).register_prehook(functools.partial(self.on_gradient, index)))

    def on_gradient(self, index: int, gradients: Any) -> None:
        if self.last_backward != self.now:  # the first of a backward, so any zero_grad() is over
            self.last_backward, self.syncs, self.will_sync = self.now, self.will_sync, False
            leader = self.poll.leader() if self.poll else None
            self.see_what_was_kept(leader)
            if self.syncs and leader is not None:
                self.catch_up(leader, trains=True)
            if self.syncs:
                self.unsynced = {}
        if not self.syncs and gradients[0] is not None:
            self.unsynced[index] = self.unsynced.get(index) or _has_values(gradients[0])

    def see_what_was_kept(self, leader: int | None) -> None:
        gradients = [parameter.grad for parameter in self.parameters]
        empty = {index for index in self.unsynced if not _has_values(gradients[index])}
        cleared = {index for index in empty if self.unsynced[index] or gradients[index] is None}
        if empty == set(self.unsynced) and (cleared or not empty):  # then also what only other ranks have reached
            cleared = set(range(len(gradients)))
        for index, gradient in enumerate(gradients):
            if index in cleared:
                self.cleared_at[index] = self.now
                self.unsynced.pop(index, None)
            if leader is not None and index not in self.unsynced:
                self.common[index] = None if gradient is None else gradient.detach().clone()

    def catch_up(self, leader: int, trains: bool) -> None:
        common, cleared_at = broadcast_from(leader, self.ddp, (self.common, self.cleared_at))
        self.common = {}
        for index, gradient in () if trains else common.items():
            if index not in self.unsynced or cleared_at.get(index, 0) > self.last_backward:
                self.unsynced.pop(index, None)
                self.parameters[index].grad = None if gradient is None else gradient.to(self.parameters[index].device)


def _count_forward(original: Callable[..., Any], ddp: Any, is_joined_rank: bool) -> Any:
    """Under Join, every rank comes here once for each forward, whether it trains or not."""
    answer = original(ddp, is_joined_rank)
    if ddp.reducer not in _join_windows:
        with trainable_as_it_was_wrapped(ddp):
            _join_windows[ddp.reducer] = _JoinWindow(ddp)
    window = _join_windows[ddp.reducer]
    window.now, window.poll = window.now + 1, JoinPoll(ddp, not is_joined_rank)
    window.will_sync |= not is_joined_rank and ddp.require_backward_grad_sync and torch.is_grad_enabled()
    return answer


def _fill_buckets(divisor: int, original: Callable[..., Any], reducer: Any) -> Any:
    buckets = original(reducer)
    for bucket in buckets:
        offset = 0
        for parameter in bucket.parameters():
            if parameter.grad is not None and parameter.grad.is_sparse:
                bucket.set_buffer(parameter.grad.detach() / divisor)
            elif parameter.grad is not None:  # a bucket keeps each gradient in its parameter's memory format
                slot = bucket.buffer().as_strided(parameter.shape, torch.empty_like(parameter).stride(), offset)
                slot.copy_(parameter.grad.detach() / divisor)
            offset += parameter.numel()
    return buckets


@torch.enable_grad()
def _sync_for_real(reducer: Any, index: int, parameter: Any) -> None:
    """A reducer that searches remembers what no_sync has used until it next syncs, which no imitation makes it do."""
    marking_ready(reducer, [index], parameter.expand_as(parameter)).backward()  # it finds all other parameters unused


def _imitate_backward(original: Callable[..., None], ddp: Any) -> None:
    window = _join_windows[ddp.reducer]
    window.catch_up(window.poll.leader(), trains=False)  # type: ignore[union-attr, arg-type]
    own, window.unsynced = [index for index in window.unsynced if window.parameters[index].grad is not None], {}
    if not ddp._divide_by_initial_world_size:  # dividing by the ranks that train keeps an earlier average as it is
        if any(_has_values(window.parameters[index].grad) for index in own):
            raise send_what_was_accumulated.refusal(
                "this rank ran out of inputs with gradients from no_sync() that would be lost. "
                "Give every rank whole windows, or keep divide_by_initial_world_size=True."
            )
        return original(ddp)
    if own and ddp.find_unused_parameters and not ddp.static_graph:
        window.sent_used_map = True
        return _sync_for_real(ddp.reducer, own[0], window.parameters[own[0]])
    divisor = 1 if comm_hook_of(ddp) else ddp.process_group.size()  # a hook divides
    with Patches() as patches:
        patches.around(dist.Reducer, "_get_zeros_like_grad_buckets", functools.partial(_fill_buckets, divisor))
        original(ddp)


def _send_used_map_once(original: Callable[..., None], ddp: Any) -> None:
    window = _join_windows[ddp.reducer]
    if not window.sent_used_map:
        original(ddp)
    window.sent_used_map = False


def _catch_up_at_the_end(original: Callable[..., None], ddp: Any, is_last_joiner: bool) -> None:
    original(ddp, is_last_joiner)
    leader, window = JoinPoll(ddp, is_last_joiner).leader(), _join_windows.get(ddp.reducer)
    if window and leader is not None:
        window.now, window.poll = window.now + 1, None
        if is_last_joiner:
            window.see_what_was_kept(leader)
        window.catch_up(leader, trains=is_last_joiner)


def _forget_join_windows() -> None:
    while _join_windows:
        for hook in _join_windows.popitem()[1].hooks:
            hook.remove()


@Cure
def send_what_was_accumulated(patches: Patches) -> None:
    require_torch_for_join(2, 1)
    patches.callback(_forget_join_windows)
    patches.around(DistributedDataParallel, "_check_global_requires_backward_grad_sync", _count_forward)
    patches.around(DistributedDataParallel, "_match_all_reduce_for_bwd_pass", _imitate_backward)
    patches.around(DistributedDataParallel, "_match_unused_params_allreduce", _send_used_map_once)
    patches.around(DistributedDataParallel, "_sync_final_model", _catch_up_at_the_end)


apply, undo = apply_and_undo("join-accumulation", send_what_was_accumulated)
