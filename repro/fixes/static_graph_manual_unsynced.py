"""Fix for static-graph-manual-unsynced.

With static_graph=True, the first all-reduce is started by a node that DDP adds to its forward's output.
Lightning's manual_backward runs inside that forward, before the node exists, so the reducer never ends
its first iteration and the ranks never sync. This starts that all-reduce after the first manual backward.

It wraps the strategy's backward, since a subclass's own post_backward need not call its parent's.
Assumes, and raises otherwise: the first manual backward syncs, unless static-graph-accumulation is fixed too.

Upstream: https://github.com/Lightning-AI/pytorch-lightning/issues/18086
Versions: Lightning before 2.6. On later releases only the refusal is left.
Cost: none.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

import importlib
import weakref
from typing import Any, Callable

_patched: list[Any] = []
_started: weakref.WeakSet[Any] = weakref.WeakSet()


def _backward_of(strategy_class: Any) -> Callable[..., Any]:
    def backward(strategy: Any, *args: Any, **kwargs: Any) -> Any:
        ddp = strategy.model
        manual = not strategy.lightning_module.automatic_optimization
        first = manual and getattr(ddp, "static_graph", False) and ddp.reducer not in _started and not _is_trained(ddp)
        if first:
            _refuse_unsynced(ddp)
            _started.add(ddp.reducer)
        result = super(strategy_class, strategy).backward(*args, **kwargs)
        if first and "post_backward" not in vars(strategy_class) and not _is_trained(ddp):  # 2.6 has its own
            _end_first_iteration(ddp)
        return result

    return backward


def _is_trained(ddp: Any) -> bool:
    return getattr(ddp, "num_iterations", 0) > 1 or getattr(ddp, "_static_graph_delay_allreduce_enqueued", False)


def _refuse_unsynced(ddp: Any) -> None:
    can_wait = hasattr(ddp.reducer._delay_all_reduce, "__wrapped__")  # by the fix for static-graph-accumulation
    if not ddp.require_backward_grad_sync and not can_wait:
        raise RuntimeError(
            "static-graph-manual-unsynced: the first manual backward is under no_sync, where static_graph=True "
            "cannot learn the graph. Apply the fix for static-graph-accumulation too, or turn static_graph off."
        )


def _end_first_iteration(ddp: Any) -> None:
    ddp.reducer._delay_all_reduce()  # private, and unchanged since torch 1.9
    if getattr(ddp, "num_iterations", None) == 1:
        # Up to torch 2.0.1 only a forward ends the iteration, and another backward may come first.
        ddp.num_iterations += 1
        ddp.reducer.prepare_for_forward()


def apply() -> None:
    strategies = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        try:
            strategies.append(importlib.import_module(f"{package}.strategies").DDPStrategy)
        except ImportError:
            continue
    if not strategies:
        raise RuntimeError("Lightning 1.6 or later is not installed. Run without this fix.")
    for strategy in strategies:
        if strategy not in _patched:
            strategy.backward = _backward_of(strategy)
            _patched.append(strategy)


def undo() -> None:
    while _patched:
        del _patched.pop().backward
