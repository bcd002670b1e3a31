"""Fix for join-comm-hook.

With divide_by_initial_world_size=False, the reducer divides by the number of ranks that still train. With a comm hook
it leaves dividing to the hook, and torch's hooks divide by the size of the group. So each bucket is scaled up to make
good the difference. What a hook of your own divides by is measured once: one that sums, or already counts the ranks
that train, is left alone.

Assumes, and raises before the update otherwise: the hook sums or averages; it is a Python hook; if it was registered
before the fix, the model has not run yet, and has the default process group and no static_graph or mixed_precision.

Upstream: no report found.
Versions: torch 2.1 and later.
Cost: with that setting and a hook, a small all-reduce for each forward; one bucket is all-reduced twice to measure.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks."
_AVERAGING = (f"{_HOOKS}default_hooks", f"{_HOOKS}powerSGD_hook")
_STEPPING = (f"{_HOOKS}optimizer_overlap_hooks", f"{_HOOKS}ddp_zero_hook")  # they update before they could be measured
_TOLERANCE = 0.05  # of a measured divisor: ten times the rounding of a hook that sends bfloat16
_originals: dict[tuple[Any, str], Any] = {}
_hooks: weakref.WeakKeyDictionary[Any, _ScaledHook] = weakref.WeakKeyDictionary()  # by reducer


class _ScaledHook:
    def __init__(self, hook: Any) -> None:
        self.hook = hook
        self.group: Any = None
        self.ranks = self.training = 1
        home, wraps_another = getattr(hook, "__module__", ""), "<locals>" in getattr(hook, "__qualname__", "")
        self.divides_by_all = True if home in _STEPPING or (home in _AVERAGING and not wraps_another) else None

    def __call__(self, state: Any, bucket: Any) -> Any:
        if self.training < self.ranks and _originals:
            if self.divides_by_all is None:
                return self.measure(state, bucket)
            if self.divides_by_all:
                bucket.buffer().mul_(self.ranks / self.training)
        return self.hook(state, bucket)

    def measure(self, state: Any, bucket: Any) -> Any:
        total = bucket.buffer().to_dense().to(torch.float64, copy=True)
        dist.all_reduce(total, group=self.group)
        future = self.hook(state, bucket)
        reduced = future.wait()
        seen = reduced.to_dense().double()
        divisor = (seen * total).sum() / (seen * seen).sum()
        if not divisor.isfinite():  # zeros, or an overflow that a scaler will skip
            return future
        nearest = min((1, self.training, self.ranks), key=lambda each: abs(float(divisor) - each))
        if abs(divisor / nearest - 1) > _TOLERANCE:
            raise RuntimeError(
                f"join-comm-hook: the comm hook neither sums nor averages (it divides by {float(divisor):.3g}), so it "
                "cannot be scaled. Keep divide_by_initial_world_size=True, or drop the hook."
            )
        self.divides_by_all = nearest == self.ranks
        if self.divides_by_all:
            reduced.mul_(self.ranks / self.training)
        return future


def _register(original: Callable[..., None], reducer: Any, state: Any, hook: Any) -> None:
    scaled = _ScaledHook(hook)
    original(reducer, state, scaled)
    _hooks[reducer] = scaled


def _adopt_hook(original: Callable[..., Any], ddp: Any, **options: Any) -> Any:
    """A reducer takes one hook for good, so a model that has had its own since before the fix gets another reducer."""
    wanted = not options.get("divide_by_initial_world_size", True) and ddp.reducer not in _hooks
    plain = ddp.process_group is dist.group.WORLD and not ddp.static_graph and ddp.mixed_precision is None
    if wanted and plain and getattr(ddp, "_comm_hooks", None) and not ddp._lazy_init_ran:
        hook, state = ddp._comm_hooks.pop()
        ddp.__setstate__(ddp.__getstate__())
        ddp.register_comm_hook(state, hook)
    return original(ddp, **options)


def _count_ranks(original: Callable[..., Any], ddp: Any, is_joined_rank: bool) -> Any:
    """Under Join, every rank comes here once for each forward, whether it trains or not."""
    answer, hook = original(ddp, is_joined_rank), _hooks.get(ddp.reducer)
    ranks = training = ddp.process_group.size()
    if not ddp._divide_by_initial_world_size and (hook or ddp._get_ddp_logging_data().get("comm_hook")):
        count = torch.tensor([float(not is_joined_rank)], device=ddp.device)
        dist.all_reduce(count, group=ddp.process_group)
        training = int(count.item())
    if hook:
        hook.group, hook.ranks, hook.training = ddp.process_group, ranks, training
    elif training < ranks:
        raise RuntimeError(
            "join-comm-hook: this model's comm hook is built in or older than the fix, and cannot be scaled. "
            "Apply the fix first, then call register_comm_hook()."
        )
    return answer


def _leave_join(original: Callable[..., None], ddp: Any, is_last_joiner: bool) -> None:
    if ddp.reducer in _hooks:
        _hooks[ddp.reducer].training = _hooks[ddp.reducer].ranks
    original(ddp, is_last_joiner)


def _patch(owner: Any, name: str, patch: Callable[..., Any]) -> None:
    _originals[owner, name], original = vars(owner)[name], getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: patch(original, *args, **kwargs)))


def apply() -> None:
    if _originals:
        return
    if not hasattr(DistributedDataParallel, "_pre_forward"):
        raise RuntimeError(f"torch {torch.__version__} is older than 2.1. Upgrade, or drop the comm hook.")
    _patch(dist, "_register_comm_hook", _register)
    _patch(DistributedDataParallel, "join_hook", _adopt_hook)
    _patch(DistributedDataParallel, "_check_global_requires_backward_grad_sync", _count_ranks)
    _patch(DistributedDataParallel, "_sync_final_model", _leave_join)


def undo() -> None:
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)
