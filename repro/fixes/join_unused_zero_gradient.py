"""Fix for join-unused-zero-gradient.

A rank that has joined all-reduces its map of used parameters in place, and never clears it. So it goes on reporting
what was used before, and a layer that nobody uses gets a gradient of zero. Here it reports nothing.

Assumes, and raises before the update otherwise: under static_graph, which settles for good what is used, a rank that
still trains uses each parameter that the rank which has joined was using.

Upstream: no report found.
Versions: torch 1.11 and later.
Cost: none, but under Join with static_graph a small all-reduce for each forward and a Python hook for each parameter.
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
_imitated: weakref.WeakSet[Any] = weakref.WeakSet()
_reached: weakref.WeakKeyDictionary[Any, dict[str, bool]] = weakref.WeakKeyDictionary()  # by static_graph wrapper


def _imitate_search(original: Callable[..., None], ddp: Any) -> None:
    if not ddp.static_graph:
        ddp.reducer._get_local_used_map().zero_()
        _imitated.add(ddp)
    original(ddp)


def _leave_join(original: Callable[..., None], ddp: Any, is_last_joiner: bool) -> None:
    original(ddp, is_last_joiner)
    if ddp in _imitated:  # the map holds the last sum, which this rank's next backward would send as its own
        _imitated.discard(ddp)
        ddp.reducer._get_local_used_map().zero_()


def _note(reached: dict[str, bool], name: str, gradient: Any) -> None:
    reached[name] = reached[name] or gradient is not None


def _refuse_orphans(original: Callable[..., Any], ddp: Any, is_joined_rank: bool) -> Any:
    """Under Join, every rank comes here once for each forward, whether it trains or not."""
    answer = original(ddp, is_joined_rank)
    if not ddp.static_graph:
        return answer
    if ddp not in _reached:
        _reached[ddp] = {name: False for name, _ in ddp.module.named_parameters()}
        for name, parameter in ddp.module.named_parameters():
            if parameter.requires_grad:
                parameter.register_hook(functools.partial(_note, _reached[ddp], name))
    reached = _reached[ddp]
    users = torch.tensor([float(used and not is_joined_rank) for used in reached.values()], device=ddp.device)
    dist.all_reduce(users, group=ddp.process_group)
    for name, count in zip(reached, users.tolist()):
        if reached[name] and not count:
            raise RuntimeError(
                f"join-unused-zero-gradient: no rank that still trains uses {name}, and static_graph=True would give "
                "it a gradient of zero. Replace it with find_unused_parameters=True."
            )
    return answer


def _patch(owner: Any, name: str, patch: Callable[..., Any]) -> None:
    _originals[owner, name], original = vars(owner)[name], getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: patch(original, *args, **kwargs)))


def apply() -> None:
    if _originals:
        return
    if not hasattr(dist.Reducer, "_get_local_used_map"):
        raise RuntimeError(f"torch {torch.__version__} is older than 1.11. Upgrade, or give all ranks equal inputs.")
    _patch(DistributedDataParallel, "_match_unused_params_allreduce", _imitate_search)
    _patch(DistributedDataParallel, "_sync_final_model", _leave_join)
    _patch(DistributedDataParallel, "_check_global_requires_backward_grad_sync", _refuse_orphans)


def undo() -> None:
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)
