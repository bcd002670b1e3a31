"""Fix for static-graph-manual-unsynced.

With static_graph=True, the first all-reduce is started by a node that DDP adds to its forward's output.
Lightning's manual_backward runs inside that forward, before the node exists, so the reducer never ends
its first iteration and the ranks never sync. This starts that all-reduce after the first manual backward.

Upstream: https://github.com/Lightning-AI/pytorch-lightning/issues/18086
Versions: Lightning before 2.6, which has a cure of its own.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import weakref
from typing import Any, Callable

from .shared.patching import Cure, Patches, apply_and_undo

_started: weakref.WeakSet[Any] = weakref.WeakSet()  # reducers


def _manual_backward(cured: bool, original: Callable[..., Any], strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
    ddp = strategy.model
    static = getattr(ddp, "static_graph", False) and not strategy.lightning_module.automatic_optimization
    first = static and ddp.reducer not in _started and not _has_learnt(ddp)
    if first:
        _refuse_unsynced(ddp)
        _started.add(ddp.reducer)
    result = original(strategy, *args, **kwargs)
    if first and not cured and not _has_learnt(ddp):
        ddp.reducer._delay_all_reduce()  # private, and unchanged since torch 1.9
        if getattr(ddp, "num_iterations", None) == 1:
            # Up to torch 2.0.1 only a forward ends the iteration, and another backward may come first.
            ddp.num_iterations += 1
            ddp.reducer.prepare_for_forward()
    return result


def _has_learnt(ddp: Any) -> bool:
    return getattr(ddp, "num_iterations", 0) > 1 or getattr(ddp, "_static_graph_delay_allreduce_enqueued", False)


def _refuse_unsynced(ddp: Any) -> None:
    can_wait = hasattr(ddp.reducer._delay_all_reduce, "__wrapped__")  # by the fix for static-graph-accumulation
    if not ddp.require_backward_grad_sync and not can_wait:
        raise end_the_first_iteration.refusal(
            "the first manual backward is under no_sync, where static_graph=True cannot learn the graph. "
            "Apply the fix for static-graph-accumulation too, or turn static_graph off."
        )


@Cure
def end_the_first_iteration(patches: Patches) -> None:
    strategies = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with contextlib.suppress(ImportError):
            strategies.append(importlib.import_module(f"{package}.strategies").DDPStrategy)
    if not strategies:
        raise RuntimeError("Lightning 1.6 or later is not installed. Run without this fix.")
    for strategy in strategies:  # not post_backward, as that of a subclass need not call its parent's
        patches.around(strategy, "backward", functools.partial(_manual_backward, "post_backward" in vars(strategy)))


apply, undo = apply_and_undo("static-graph-manual-unsynced", end_the_first_iteration)
