"""A copy of a weight, which can tell whether the weight has changed since."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

TORCH_RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
# A fix's own operators are hidden from dispatch modes. A selective checkpoint, for one, counts those that it sees.
unobserved: Any = contextlib.nullcontext
if TORCH_RELEASE >= (2, 0):
    from torch.utils._mode_utils import no_dispatch as unobserved  # type: ignore[no-redef]


def is_compiling() -> bool:
    return getattr(getattr(torch, "compiler", None), "is_compiling", bool)()  # from torch 2.3


def is_weight(tensor: Any) -> bool:
    """Whatever the graph did not compute, and views of it. A detached weight cannot be told from an input or a mask."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    # From its second call, TorchScript saves its weights as if it had computed them.
    return node is None or (type(node).__name__ == "CppFunction" and "DifferentiableGraph" in node.name())


def is_transformed(tensor: Any) -> bool:
    return TORCH_RELEASE >= (2, 0) and torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_dense(tensor: Any) -> bool:
    """Whether it is an array of numbers in memory, unlike a sparse tensor, a DTensor or what FSDP has freed."""
    if getattr(type(tensor), "__torch_dispatch__", None) is not getattr(torch.Tensor, "__torch_dispatch__", None):
        return False
    if tensor.layout != torch.strided or is_transformed(tensor) or getattr(tensor, "_is_zerotensor", bool)():
        return False
    if any(getattr(tensor, kind, False) for kind in ("is_nested", "is_quantized", "is_meta")):
        return False
    return (tensor.untyped_storage() if TORCH_RELEASE >= (2, 0) else tensor.storage()).size() > 0


def same_values(tensor: Any, other: Any) -> bool:
    if not is_dense(tensor) or (tensor.shape, tensor.dtype, tensor.device) != (other.shape, other.dtype, other.device):
        return False
    with unobserved():
        both_nan = (tensor != tensor) & (other != other)
        return bool(((tensor == other) | both_nan).all())


def copy_with_strides(tensor: Any) -> Any:
    """clone() would close the gaps of a slice, which compiled code relies on, and fill in an expanded tensor."""
    with unobserved():
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        memory = tensor.detach().as_strided([span if tensor.numel() else 0], [1]).clone()
        return memory.as_strided(tensor.shape, tensor.stride())


class Stash:
    """It compares values, because fused optimizers and writes through ``.data`` leave the version as it was."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.copy = copy_with_strides(tensor) if is_dense(tensor) else None
        self.version = tensor._version if self.copy is None else None

    def is_stale(self) -> bool:
        if self.copy is None:
            return self.tensor._version != self.version
        return not same_values(self.tensor, self.copy)


def was_saved_unfilled() -> bool:
    """In a backward. RReLU alone saves a tensor, its noise, before its kernel has filled it."""
    node = getattr(torch._C, "_current_autograd_node", lambda: None)()  # from torch 2.0
    return type(node).__name__.startswith("RreluWithNoise")
