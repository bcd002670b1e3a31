"""Fix for join-zero-stale-shard.

A rank that has joined still steps its shard of a ZeroRedundancyOptimizer, with whatever .grad it was left with.
Keeping the all-reduce's result would not do: that rank runs no clipping, scaler or scheduler either. So a rank that
still trains announces each step, and hands over the shard's gradients and weights and the optimizer's settings.

Assumes, and raises before the update otherwise: the fix is applied before the Join block is entered; ZeRO is not
the first joinable; the ranks that still train step together; a step calls its closure once. A joinable of your own
must call Join.notify_join_context(), as torch asks. With overlap_with_ddp=True, nothing changes.

Upstream: no report found.
Versions: torch 2.1 and later.
Cost: a small all-reduce for each forward and step under Join. While a rank has joined, each step also broadcasts
the gradients and weights of its shard.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
import torch.distributed as dist

_BUG = "join-zero-stale-shard"

# From here on, the two fixes for ZeRO under Join are alike: neither fault can be cured without the other.

_JOINED, _GOES_ON, _FIRST_STEP = 0, 1, 2  # what a rank does next; _FIRST_STEP + n is a step of the nth joinable
_CLAIM = "_announces_zero_steps"  # on a Join, so that only one of the two fixes serves it
_originals: dict[tuple[Any, str], Any] = {}
_training: list[Any] = []  # the Join blocks that this rank is inside


def _is_sharded(joinable: Any) -> bool:
    return hasattr(joinable, "_local_step") and not joinable._overlap_with_ddp


def _join_of(joinable: Any) -> Any:
    return next((join for join in _training if joinable in join._joinables), None)


def _announce(join: Any, plan: int) -> list[int]:
    """Returns the plan of every rank."""
    table = torch.zeros(dist.get_world_size(join._process_group), dtype=torch.int32, device=join._device)
    table[join._rank] = plan
    dist.all_reduce(table, group=join._process_group)
    plans = table.tolist()
    if len(set(plans) - {_JOINED}) > 1:
        raise RuntimeError(
            f"{_BUG}: one rank steps its ZeroRedundancyOptimizer while another goes on accumulating. "
            "Step after the same micro-batches on every rank, and not early when the inputs end."
        )
    return plans


def _broadcast(zero: Any, source: int, own: Any, like: Any) -> Any:
    sends = zero.global_rank == source
    tensor = own.detach().contiguous() if sends else like.new_empty(like.shape)
    dist.broadcast(tensor, source, zero.process_group)
    return tensor


def _hand_over(zero: Any, plans: list[int]) -> None:
    """Give the ranks that have joined all that the loop may have changed: gradients, weights and settings."""
    source = dist.get_global_rank(zero.process_group, plans.index(max(plans)))
    joined = plans[zero.rank] == _JOINED
    orphans = [parameter for parameter in zero._all_params if plans[zero._param_to_rank[parameter]] == _JOINED]
    settings = []
    for group in zero.param_groups:
        settings.append({name: value for name, value in group.items() if name != "params"})
    layouts = [None if parameter.grad is None else parameter.grad.is_sparse for parameter in orphans]
    message: list[Any] = [settings, layouts]
    dist.broadcast_object_list(message, source, zero.process_group, zero.join_device)
    settings, layouts = message
    for parameter, sparse in zip(orphans, layouts):
        weights, gradient = _broadcast(zero, source, parameter, parameter), None
        if sparse:
            message = [parameter.grad.cpu() if zero.global_rank == source else None]
            dist.broadcast_object_list(message, source, zero.process_group, zero.join_device)
            gradient = message[0].to(parameter.device)
        elif sparse is not None:
            gradient = _broadcast(zero, source, parameter.grad, parameter)
        if joined:
            parameter.data.copy_(weights)
            parameter.grad = gradient
    for group, values in zip(zero.param_groups, settings) if joined else ():
        for name, value in values.items():
            group[name] = value.to(group[name].device) if torch.is_tensor(group.get(name)) else value


def _lead_step(join: Any, zero: Any) -> bool:
    """Returns whether a rank has joined."""
    plans = _announce(join, _FIRST_STEP + join._joinables.index(zero))
    if _JOINED in plans:
        _hand_over(zero, plans)
    return _JOINED in plans


def _follow_steps(join: Any) -> None:
    """On a rank that has joined, take each step that the others take before they go on."""
    while max(plans := _announce(join, _JOINED)) >= _FIRST_STEP:
        zero = join._joinables[max(plans) - _FIRST_STEP]
        own_gradients, hooks = [parameter.grad for parameter in zero._all_params], zero._optimizer_step_pre_hooks
        _hand_over(zero, plans)
        zero._optimizer_step_pre_hooks = {}  # they have acted on what was handed over
        zero.step()
        zero._optimizer_step_pre_hooks = hooks
        # No zero_grad() follows on this rank, so what it was lent would leak into the next epoch.
        for parameter, gradient in zip(zero._all_params, own_gradients):
            parameter.grad = gradient


class _FollowingHook:
    """Another joinable's hook, and then the steps that come after it."""

    def __init__(self, join: Any, hook: Any) -> None:
        self.join, self.hook, self.post_hook = join, hook, hook.post_hook

    def main_hook(self) -> None:
        self.hook.main_hook()
        _follow_steps(self.join)


def _local_step(
    original: Callable[..., Any], zero: Any, gradients: Any = None, closure: Any = None, **more: Any
) -> Any:
    join = _join_of(zero)
    followed: list[bool] = []

    def closure_then_lead() -> Any:
        if any(followed):
            raise RuntimeError(f"{_BUG}: a rank that has joined cannot repeat a closure. Give all ranks equal inputs.")
        loss = closure()
        if not followed:
            followed.append(_lead_step(join, zero))
        return loss

    if join is None or not _is_sharded(zero):
        return original(zero, gradients, closure, **more)
    if closure is None:
        _lead_step(join, zero)
    return original(zero, gradients, closure and closure_then_lead, **more)


def _notify(original: Callable[..., Any], joinable: Any) -> Any:
    join = _join_of(joinable)
    if join is not None and not _is_sharded(joinable):
        _announce(join, _GOES_ON)
    return original(joinable)


def _enter(original: Callable[..., Any], join: Any) -> Any:
    sharded = list(map(_is_sharded, join._joinables))
    if join._enable and any(sharded) and not sharded[0] and not hasattr(join, _CLAIM):
        setattr(join, _CLAIM, True)
        _training.append(join)
    return original(join)


def _exit(original: Callable[..., Any], join: Any, error: Any, *details: Any) -> Any:
    if join not in _training:
        return original(join, error, *details)
    _training.remove(join)
    delattr(join, _CLAIM)
    hooks, join._join_hooks = join._join_hooks, []
    for joinable, hook in zip(join._joinables, hooks):
        if not _is_sharded(joinable):
            join._join_hooks.append(_FollowingHook(join, hook))
    try:
        if not error:
            _follow_steps(join)
        return original(join, error, *details)
    finally:
        join._join_hooks = hooks


def _refuse_blind_step(original: Callable[..., None], hook: Any) -> None:
    if _is_sharded(hook.zero):
        raise RuntimeError(
            f"{_BUG}: this rank would step its shard on an old gradient. Apply the fix before the Join block, "
            "and list the model first: Join([model, optimizer])."
        )
    original(hook)


def _patch(owner: Any, name: str, patch: Callable[..., Any]) -> None:
    _originals[owner, name], original = vars(owner)[name], getattr(owner, name)
    patched = functools.wraps(original)(lambda *args, **kwargs: patch(original, *args, **kwargs))
    setattr(owner, name, staticmethod(patched) if isinstance(vars(owner)[name], staticmethod) else patched)


def apply() -> None:
    if _originals:
        return
    if not hasattr(torch.nn.parallel.DistributedDataParallel, "_pre_forward"):
        raise RuntimeError(f"torch {torch.__version__} is older than 2.1. Upgrade, or give all ranks equal inputs.")
    from torch.distributed.algorithms.join import Join
    from torch.distributed.optim.zero_redundancy_optimizer import ZeroRedundancyOptimizer, _ZeROJoinHook

    _patch(Join, "__enter__", _enter)
    _patch(Join, "__exit__", _exit)
    _patch(Join, "notify_join_context", _notify)
    _patch(_ZeROJoinHook, "main_hook", _refuse_blind_step)
    _patch(ZeroRedundancyOptimizer, "_local_step", _local_step)  # not step(), which torch and schedulers wrap


def undo() -> None:
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)
