"""Fix for static-graph-accumulation.

With static_graph=True, DDP all-reduces at the end of its first backward even under no_sync, where the
reducer was never prepared, and crashes. So the warm-up syncs, whatever no_sync says. That changes no
result: a mean of gradients that are already averaged is the same mean. Putting the all-reduce off
instead is wrong: the reducer counts the unsynced hooks, and ranks diverge from the second step.

Upstream: https://github.com/Lightning-AI/pytorch-lightning/issues/19354
Versions: torch 1.11 and later.
Cost: one more all-reduce in the whole run; two up to torch 2.0.1.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_FLAG = "require_backward_grad_sync"
_original: Any = None


def apply() -> None:
    global _original
    if _original is not None:
        return
    if not hasattr(DistributedDataParallel, "_set_static_graph"):
        raise RuntimeError(f"torch {torch.__version__} has no static_graph. Run without this fix.")
    # _pre_forward came in 2.1. Before it, only a second synced forward ends the first iteration.
    warm_up = 1 if hasattr(DistributedDataParallel, "_pre_forward") else 2
    synced: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
    prepare = torch.distributed.Reducer.prepare_for_backward

    def prepare_for_backward(reducer: Any, *args: Any) -> None:
        synced[reducer] = synced.get(reducer, 0) + 1
        prepare(reducer, *args)

    def must_sync(ddp: Any) -> bool:
        learning = ddp.static_graph and hasattr(ddp, "reducer") and synced.get(ddp.reducer, 0) < warm_up
        return vars(ddp)[_FLAG] or learning

    # The flag, not no_sync(): scripts also set it by hand, and Lightning reads it inside the forward.
    setattr(DistributedDataParallel, _FLAG, property(must_sync, lambda ddp, value: vars(ddp).update({_FLAG: value})))
    _original = vars(torch.distributed.Reducer)["prepare_for_backward"]
    torch.distributed.Reducer.prepare_for_backward = prepare_for_backward


def undo() -> None:
    global _original
    if _original is not None:
        delattr(DistributedDataParallel, _FLAG)
        torch.distributed.Reducer.prepare_for_backward, _original = _original, None
