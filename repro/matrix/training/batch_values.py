"""Boils batches or weights down to one short tensor, which tells other values from the same ones rounded otherwise."""

from __future__ import annotations

import hashlib
import numbers
import pickle
import sys
from collections import abc
from typing import Any, Iterator

import torch

from ...record import projection


def _leaves(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Tensors and single numbers. Text becomes numbers through a hash."""
    if isinstance(value, (torch.Tensor, numbers.Real)):
        yield value
    elif isinstance(value, (str, bytes)):
        yield from hashlib.sha256(ascii(value).encode()).digest()[:4]
    elif isinstance(value, abc.Mapping):
        yield from _leaves([value[key] for key in sorted(value, key=str)], seen)
    elif isinstance(value, (abc.Sequence, abc.Set)):
        for item in sorted(value, key=str) if isinstance(value, abc.Set) else value:
            yield from _leaves(item, seen)
    elif hasattr(value, "__array_interface__"):  # an array or an image, so numpy is there
        array = sys.modules["numpy"].asarray(value)
        yield from _leaves(torch.tensor(array.astype(float)) if array.dtype.kind in "biuf" else array.tolist(), seen)
    elif not (hasattr(value, "__dict__") or hasattr(value, "__slots__")):  # written in C, such as a date
        yield from _leaves(pickle.dumps(value, protocol=4), seen)
    elif id(value) not in seen:  # an object may refer to itself
        seen[id(value)] = value
        slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        yield from _leaves([slots, getattr(value, "__dict__", {})], seen)


def _at_unit_size(tensor: Any) -> Any:
    """So that large token ids cannot hide a change in small features. Its size is kept beside it."""
    if getattr(tensor, "is_nested", False):
        tensor = torch.cat([row.reshape(-1) for row in tensor.unbind()])
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).detach().double().reshape(-1)
    flat = flat.masked_fill(~torch.isfinite(flat), 0.0)  # as in an additive mask
    size = flat.norm().clamp(min=torch.finfo(flat.dtype).tiny)
    return torch.cat([projection.by_index(flat / size, torch.float64), size.log1p()[None]]).cpu()


def values_of(batches: Any) -> Any:
    tensors, singles = [], [0.0]
    for leaf in _leaves(batches, {}):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
        else:
            singles.append(float(leaf))
    tensors.append(torch.tensor(singles, dtype=torch.float64))
    return torch.cat([_at_unit_size(tensor) for tensor in tensors if tensor.numel()])
