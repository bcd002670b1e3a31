"""Follows values that autograd has lost, to see whether they still reach the loss.

A gathered tensor may only be logged, and a layer's output may be thrown away: neither is a fault. So such a tensor
is marked, by changing its class, and the mark passes to what is computed from it. Where a marked value without a
gradient enters the autograd graph, the mark ends, and a hook tells whether a backward comes through.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Callable

import torch

from .sketch import tensors_in

_MARK = "_ddp_repro_origin"
# These take only a shape or a type from their argument.
_MAKES_NEW = re.compile(r"new_|.*_like$")
# Of these only the first argument flows on: the others give a shape, or are statistics that get written.
_READS_FIRST = re.compile(r"(to|.*_as|batch_norm|instance_norm)$")

# torch.compile would trace a marked tensor's class, so where it is used a run without it follows the values.
declining = declined = False


@dataclass
class Origin:
    """``entered`` is given the operands that have a gradient, and returns what to call if a backward gets there."""

    entered: Callable[[list[Any]], Callable[[], None] | None]
    ends_at_detach: bool
    live: bool = True


def _unmark(tensor: Any) -> Origin | None:
    tensor.__class__ = torch.Tensor
    origin: Origin | None = tensor.__dict__.pop(_MARK, None)
    return origin


def is_marked(tensor: Any) -> bool:
    return type(tensor) is _Marked


def unmark(value: Any, origin: Origin | None) -> None:
    for tensor in tensors_in(value):
        if is_marked(tensor) and tensor.__dict__.get(_MARK) is origin:
            _unmark(tensor)


def mark(value: Any, origin: Origin) -> None:
    global declined
    if declining:
        declined = True
        return
    for tensor in tensors_in(value):
        if type(tensor) in (torch.Tensor, _Marked) and tensor.is_floating_point():
            tensor.__dict__[_MARK] = origin
            tensor.__class__ = _Marked


def _operands(values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _operands(value)
    return found


class _Marked(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = _operands([*args, *(kwargs or {}).values()])
        origins = [(tensor, _unmark(tensor)) for tensor in operands if type(tensor) is cls]
        live = [(tensor, origin) for tensor, origin in origins if origin and origin.live]
        name = getattr(function, "__name__", "")
        read = [(t, origin) for t, origin in live if not _READS_FIRST.match(name) or t is operands[0]]
        lost = [origin for tensor, origin in read if not tensor.requires_grad]
        attached = [tensor for tensor in operands if tensor.requires_grad] if lost else []
        try:
            if origins:
                result = function(*args, **(kwargs or {}))
            else:  # the marked argument is in a container that we do not search
                with getattr(torch._C, "DisableTorchFunctionSubclass", torch._C.DisableTorchFunction)():
                    result = function(*args, **(kwargs or {}))
            outputs = _operands([args[0] if name == "__setitem__" else result])
            if read and outputs and not _MAKES_NEW.match(name):
                _pass_on(outputs, read[0][1], lost, attached, name)
            return result
        finally:
            for tensor, origin in live:
                mark(tensor, origin)


def _pass_on(outputs: list[Any], origin: Origin, lost: list[Origin], attached: list[Any], name: str) -> None:
    entering = [output for output in outputs if attached and output.grad_fn is not None]
    if entering:
        for source in {id(source): source for source in lost}.values():
            reached = source.entered(attached)
            for output in entering if reached else ():
                output.register_hook(lambda gradient, reached=reached: reached())
    elif not (origin.ends_at_detach and name == "detach"):
        mark(outputs, origin)
