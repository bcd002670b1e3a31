"""Fix for join-zero-stale-shard and join-zero-accumulation.

A rank that has joined steps its shard of a ZeroRedundancyOptimizer once for each forward of the others, with whatever
.grad it was left with. Keeping the all-reduce's result would not do: that rank runs no clipping, scaler or scheduler
either. So a rank that still trains announces each step, and hands over the shard's gradients and weights and the
optimizer's settings. A job that then no longer hangs would meet Join's silent bugs, so their cures come along.

Upstream: no report found.
Versions: torch 2.1 and later.
"""

from __future__ import annotations

import types
from typing import Any, Callable

from torch.distributed.algorithms.join import Join

from .join_accumulation import send_what_was_accumulated
from .join_comm_hook import divide_by_the_ranks_that_train
from .join_optimizer_state import copy_the_missed_state
from .join_unused_zero_gradient import drop_zeros_of_a_static_graph, report_nothing_as_used
from .shared.join_broadcast import broadcast_from, overwritten, settings_of
from .shared.join_ranks import JoinPoll, require_torch_for_join
from .shared.patching import Cure, Patches, apply_and_undo

_JOINED, _GOES_ON, _FIRST_STEP = 0, 1, 2  # what a rank does next; _FIRST_STEP + n is a step of the nth joinable
_join_of: dict[int, Any] = {}  # by the id of a joinable, while this rank trains in a block with a sharded optimizer


def _is_sharded(joinable: Any) -> bool:
    return hasattr(joinable, "_local_step") and not joinable._overlap_with_ddp


def _announce(join: Any, plan: int) -> list[int]:
    """Returns the plan of every rank."""
    plans = JoinPoll(join._joinables[0], plan).answers()
    if len(set(plans) - {_JOINED}) > 1:
        raise step_zero_together.refusal(
            "one rank steps its ZeroRedundancyOptimizer while another goes on accumulating. "
            "Step after the same micro-batches on every rank, and not early when the inputs end."
        )
    return plans


def _hand_over_shards(zero: Any, plans: list[int]) -> None:
    """Give the ranks that have joined all that the loop may have changed: gradients, weights and settings."""
    parameters = [parameter for parameter in zero._all_params if plans[zero._param_to_rank[parameter]] == _JOINED]
    own = [(parameter.data, parameter.grad) for parameter in parameters], list(map(settings_of, zero.param_groups))
    tensors, settings = broadcast_from(plans.index(max(plans)), zero, own)
    if plans[zero.rank] == _JOINED:
        for parameter, (weights, gradient) in zip(parameters, tensors):
            parameter.data.copy_(weights)
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        for group, values in zip(zero.param_groups, settings):
            group.update(overwritten(group, values))


def _lead_step(original: Callable[..., Any], zero: Any, gradients: Any = None, closure: Any = None, **more: Any) -> Any:
    if id(zero) not in _join_of or not _is_sharded(zero):
        return original(zero, gradients, closure, **more)
    join = _join_of[id(zero)]
    plans: list[int] = []

    def announce_after_closure() -> Any:
        if _JOINED in plans:
            raise step_zero_together.refusal("a rank that has joined cannot repeat a closure. Give ranks equal inputs.")
        loss = closure() if closure else None
        if not plans:
            plans.extend(_announce(join, _FIRST_STEP + join._joinables.index(zero)))
            if _JOINED in plans:
                _hand_over_shards(zero, plans)
        return loss

    if closure is None:
        announce_after_closure()
    return original(zero, gradients, closure and announce_after_closure, **more)


def _go_on(original: Callable[..., Any], joinable: Any) -> Any:
    if id(joinable) in _join_of and not _is_sharded(joinable):
        _announce(_join_of[id(joinable)], _GOES_ON)
    return original(joinable)


def _follow_steps(join: Any) -> None:
    """On a rank that has joined, take each step that the others take before they go on."""
    while max(plans := _announce(join, _JOINED)) >= _FIRST_STEP:
        zero = join._joinables[max(plans) - _FIRST_STEP]
        own_gradients = [parameter.grad for parameter in zero._all_params]
        _hand_over_shards(zero, plans)
        with Patches() as patches:
            patches.replace(zero, "_optimizer_step_pre_hooks", {})  # they have acted on what was handed over
            zero.step()
        for parameter, gradient in zip(zero._all_params, own_gradients):
            parameter.grad = gradient


def _enter_with_zero(original: Callable[..., Any], join: Any) -> Any:
    if join._enable and any(map(_is_sharded, join._joinables)) and not _is_sharded(join._joinables[0]):
        _join_of.update(dict.fromkeys(map(id, join._joinables), join))
    return original(join)


def _exit_with_zero(original: Callable[..., Any], join: Any, error: Any, *details: Any) -> Any:
    served = [_join_of.pop(id(joinable), None) for joinable in join._joinables]
    if error or join not in served:
        return original(join, error, *details)
    follow = types.SimpleNamespace(main_hook=lambda: _follow_steps(join), post_hook=lambda is_last_joiner: None)
    hooks = []
    for joinable, hook in zip(join._joinables, join._join_hooks):
        hooks += [] if _is_sharded(joinable) else [hook, follow]
    with Patches() as patches:
        patches.replace(join, "_join_hooks", hooks)
        _follow_steps(join)
        return original(join, error, *details)


def _refuse_blind_step(original: Callable[..., None], hook: Any) -> None:
    if _is_sharded(hook.zero):
        raise step_zero_together.refusal(
            "this rank would step its shard on an old gradient. Apply the fix before the Join block, "
            "and list the model first: Join([model, optimizer])."
        )
    original(hook)


@Cure
def step_zero_together(patches: Patches) -> None:
    require_torch_for_join(2, 1)
    from torch.distributed.optim.zero_redundancy_optimizer import ZeroRedundancyOptimizer, _ZeROJoinHook

    patches.callback(_join_of.clear)
    patches.around(Join, "__enter__", _enter_with_zero)
    patches.around(Join, "__exit__", _exit_with_zero)
    patches.around(Join, "notify_join_context", _go_on)
    patches.around(_ZeROJoinHook, "main_hook", _refuse_blind_step)
    patches.around(ZeroRedundancyOptimizer, "_local_step", _lead_step)  # not step(), which torch and schedulers wrap


apply, undo = apply_and_undo(
    "join-zero-stale-shard, join-zero-accumulation",
    step_zero_together,
    send_what_was_accumulated,
    divide_by_the_ranks_that_train,
    report_nothing_as_used,
    drop_zeros_of_a_static_graph,
    copy_the_missed_state,
)
