"""What a subclass of the HF Trainer does with num_items_in_batch, seen in the step that it really runs."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_flatten


class CountWatch:
    """Notes whether anything uses the count in one training step."""

    def __init__(self, count: Any) -> None:
        self.count, self.used = count, False
        self.averaged: list[Any] = []  # the graph nodes of the losses that the fix has divided

    def over(self, value: Any) -> Any:
        watched = value.as_subclass(_WatchedCount)
        watched.watch = self
        return watched


class _WatchedCount(torch.Tensor):
    watch: CountWatch

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") != "__get__":  # to ask for its device, as DDP does, is no use of it
            for value in tree_flatten((args, kwargs))[0]:
                if isinstance(value, cls):
                    value.watch.used = True
        with torch._C.DisableTorchFunction():  # so results are plain tensors
            return function(*args, **(kwargs or {}))


def last_divisor(loss: Any) -> float:
    """The constant by which the last operation divided the loss, or 1."""
    node = loss.grad_fn
    if type(node).__name__ not in ("DivBackward0", "MulBackward0") or node.next_functions[1][0] is not None:
        return 1
    constant = float(node._saved_other.float().mean())
    # Four decimals absorb the rounding of a fraction such as 1 / 3.
    return round(constant if type(node).__name__ == "DivBackward0" or not constant else 1 / constant, 4)
