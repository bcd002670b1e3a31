"""Fix for join-comm-hook.

With divide_by_initial_world_size=False, the reducer divides by the number of ranks that still train. With a comm hook
it leaves dividing to the hook, and torch's hooks divide by the size of the group. So each bucket is scaled up to make
good the difference. What a hook of your own divides by is measured when a rank has joined: one that sums, or already
counts the ranks that train, is left alone.

Upstream: no report found.
Versions: torch 2.1 and later.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .shared.join_ranks import JoinPoll, require_torch_for_join
from .shared.patching import Cure, Patches, apply_and_undo
from .shared.wrappers import comm_hook_of, renew_reducer

_DIVISOR_TOLERANCE = 0.05  # ten times the rounding of a hook that sends bfloat16
_scaled_hooks: weakref.WeakKeyDictionary[Any, _ScaledHook] = weakref.WeakKeyDictionary()  # by reducer


class _ScaledHook:
    def __init__(self, hook: Any, registered: bool) -> None:
        self.hook, self.registered = hook, registered
        self.group: Any = None
        self.poll: JoinPoll | None = None
        # These average, and cannot be measured: PowerSGD adds its earlier errors, and the others update the weights.
        module = getattr(hook, "__module__", "").rpartition("torch.distributed.algorithms.ddp_comm_hooks.")[2]
        known = hook is None or module in ("powerSGD_hook", "optimizer_overlap_hooks", "ddp_zero_hook")
        self.divides_by_all = True if known else None

    def __call__(self, state: Any, bucket: Any) -> Any:
        if divide_by_the_ranks_that_train.bugs and self.poll and self.poll.leader() is not None:
            training = sum(self.poll.answers())
            if self.divides_by_all is None:
                return self.measure(functools.partial(self.hook, state), bucket, training)
            if self.divides_by_all:
                bucket.buffer().mul_(self.group.size() / training)
        return self.hook(state, bucket)

    def measure(self, reduce: Callable[[Any], Any], bucket: Any, training: int) -> Any:
        """Compare the hook's result with the plain sum, and scale it if it is the average over all ranks."""
        total = bucket.buffer().to_dense().to(torch.float64, copy=True)
        dist.all_reduce(total, group=self.group)
        future = reduce(bucket)
        reduced = future.wait().to_dense().double()
        divisor = (reduced * total).sum() / (reduced * reduced).sum()
        if not divisor.isfinite():  # zeros, or an overflow that a scaler will skip
            return future
        nearest = min((1, training, self.group.size()), key=lambda each: abs(float(divisor) - each))
        if abs(divisor / nearest - 1) > _DIVISOR_TOLERANCE:
            raise divide_by_the_ranks_that_train.refusal(
                f"the comm hook neither sums nor averages (it divides by {float(divisor):.3g}), so it cannot be "
                "scaled. Keep divide_by_initial_world_size=True, or drop the hook."
            )
        self.divides_by_all = nearest == self.group.size()
        if self.divides_by_all:
            future.value().mul_(self.group.size() / training)
        return future


def _register_scaled(original: Callable[..., None], reducer: Any, state: Any, hook: Any) -> None:
    scaled = _ScaledHook(hook, registered=True)
    original(reducer, state, scaled)
    _scaled_hooks[reducer] = scaled


def _adopt_older_hook(original: Callable[..., Any], ddp: Any, **options: Any) -> Any:
    wanted = not options.get("divide_by_initial_world_size", True) and ddp.reducer not in _scaled_hooks
    # Once the model has run, a new reducer would have other buckets than those that the hook's state is kept for.
    if wanted and getattr(ddp, "_comm_hooks", None) and not ddp._lazy_init_ran:
        with contextlib.suppress(RuntimeError):  # no reason to stop before a rank has joined
            renew_reducer(ddp, divide_by_the_ranks_that_train)
    return original(ddp, **options)


def _poll_for_the_hook(original: Callable[..., Any], ddp: Any, is_joined_rank: bool) -> Any:
    """Under Join, every rank comes here once for each forward, whether it trains or not."""
    answer = original(ddp, is_joined_rank)
    if ddp._divide_by_initial_world_size or not comm_hook_of(ddp):
        return answer
    if ddp.reducer not in _scaled_hooks:
        older, _ = (getattr(ddp, "_comm_hooks", None) or [(None, None)])[0]  # none for a C++ hook, or before torch 2.3
        _scaled_hooks[ddp.reducer] = _ScaledHook(older, registered=False)
    hook = _scaled_hooks[ddp.reducer]
    hook.group, hook.poll = ddp.process_group, JoinPoll(ddp, not is_joined_rank)
    syncs = answer if is_joined_rank else ddp.require_backward_grad_sync and torch.is_grad_enabled()
    if syncs and not hook.registered and hook.poll.leader() is not None:
        if hook.divides_by_all is None:
            bucket = ddp.reducer._get_zeros_like_grad_buckets()[0]
            bucket.buffer().fill_(1)
            hook.measure(ddp.reducer._run_comm_hook, bucket, sum(hook.poll.answers()))
        if hook.divides_by_all:
            raise divide_by_the_ranks_that_train.refusal(
                "this model's comm hook is built in or older than the fix, and cannot be scaled. "
                "Apply the fix first, then call register_comm_hook()."
            )
    return answer


def _stop_scaling(original: Callable[..., None], ddp: Any, is_last_joiner: bool) -> None:
    if ddp.reducer in _scaled_hooks:
        _scaled_hooks[ddp.reducer].poll = None
    original(ddp, is_last_joiner)


@Cure
def divide_by_the_ranks_that_train(patches: Patches) -> None:
    require_torch_for_join(2, 1)
    patches.around(dist, "_register_comm_hook", _register_scaled)
    patches.around(DistributedDataParallel, "join_hook", _adopt_older_hook)
    patches.around(DistributedDataParallel, "_check_global_requires_backward_grad_sync", _poll_for_the_hook)
    patches.around(DistributedDataParallel, "_sync_final_model", _stop_scaling)


apply, undo = apply_and_undo("join-comm-hook", divide_by_the_ranks_that_train)
