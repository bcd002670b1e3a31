"""Fix for static-graph-manual-unsynced.

With static_graph=True, the first all-reduce is started by a node that DDP adds to its forward's output.
Lightning's manual_backward runs inside that forward, before the node exists, so the reducer never ends
its first iteration and the ranks never sync. This starts that all-reduce after the first manual backward.

Upstream: https://github.com/Lightning-AI/pytorch-lightning/issues/18086
Versions: Lightning before 2.6. On later releases it changes nothing.
Cost: none.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

import importlib
import weakref
from typing import Any

_patched: list[Any] = []
_started: weakref.WeakSet[Any] = weakref.WeakSet()


def _post_backward(strategy: Any, closure_loss: Any) -> None:
    ddp = strategy.model
    if strategy.lightning_module.automatic_optimization or not getattr(ddp, "static_graph", False):
        return
    if ddp.reducer not in _started:
        _started.add(ddp.reducer)
        ddp.reducer._delay_all_reduce()  # private, and unchanged since torch 1.9
        if hasattr(ddp, "num_iterations"):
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
        if "post_backward" not in vars(strategy):  # Lightning 2.6 has its own
            strategy.post_backward = _post_backward
            _patched.append(strategy)


def undo() -> None:
    while _patched:
        del _patched.pop().post_backward
