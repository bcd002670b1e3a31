"""Reaches the tensors of a script: those that an optimizer holds, their shards, and their hooks."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import torch

from . import places


def local(tensor: Any) -> Any:
    """The part of a DTensor that this rank holds, or a plain tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def address(tensor: Any) -> int:
    """Equal for a weight and for its entry in a state dict. 0 for what has no memory of its own."""
    with contextlib.suppress(RuntimeError, AttributeError, ValueError):  # sparse, lazy, or no tensor at all
        return int(local(tensor).data_ptr())
    return 0


def generators() -> list[Any]:
    """Torch's global ones. CUDA's only if it is in use, since asking would start it."""
    on_cuda = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
    return [torch.default_generator, *on_cuda]


def generator_states() -> list[Any]:
    return [generator.get_state().tolist() for generator in generators()]


def held_by(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def laid_out_like(gradient: Any, weight: Any) -> Any:
    """A DTensor's gradient may still be a partial sum. The optimizer would reduce it in the same way."""
    if hasattr(gradient, "placements") and gradient.placements != getattr(weight, "placements", gradient.placements):
        return gradient.redistribute(placements=weight.placements)
    return gradient


def hook_first(tensor: Any, hook: Callable[[Any], Any]) -> Callable[[], None]:
    """Register a hook that runs before those that the tensor has. Returns how to remove it."""
    earlier = list(tensor._backward_hooks or ())
    handle = tensor.register_hook(hook)
    for key in earlier:  # autograd ignores move_to_end
        tensor._backward_hooks[key] = tensor._backward_hooks.pop(key)
    remove: Callable[[], None] = handle.remove
    return remove


def lines_of_hooks(tensor: Any) -> list[str | None]:
    """Where each hook on the tensor's gradient is written, apart from ours."""
    lines = []
    for hook in (tensor._backward_hooks or {}).values():
        code = getattr(getattr(hook, "func", hook), "__code__", None)
        if code is None or not places.ours(code.co_filename):
            lines.append(code and places.choose([(code.co_filename, code.co_firstlineno)]))
    return lines
