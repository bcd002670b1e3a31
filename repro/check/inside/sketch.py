"""Small stand-ins for large tensors.

A sketch is a fixed random projection. It is linear and keeps distances, so sums of gradients can be formed and
compared from sketches alone, at the cost of one pass over the tensor and a kilobyte on disk.
"""

from __future__ import annotations

import functools
from typing import Any, Iterator, Mapping

import torch

WIDTH = 251  # a prime, so that the rows of a weight matrix do not line up with it


@functools.lru_cache(maxsize=None)
def _signs(count: int, device: Any, dtype: Any) -> Any:
    generator = torch.Generator().manual_seed(count)  # the script's own random numbers stay as they are
    return (torch.randint(0, 2, (count,), generator=generator, device="cpu") * 2 - 1).to(device, dtype)


def sketch(tensor: Any) -> Any:
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    flat = tensor.reshape(-1).to(torch.float64 if tensor.dtype == torch.float64 else torch.float32)
    rows = flat.numel() // WIDTH
    if not rows:
        return flat.clone()
    with torch.autocast(flat.device.type, enabled=False):
        folded = torch.mv(flat[: rows * WIDTH].view(rows, WIDTH).t(), _signs(rows, flat.device, flat.dtype))
    folded[: flat.numel() - rows * WIDTH] += flat[rows * WIDTH :]
    return folded


def tensors_in(value: Any, depth: int = 4) -> Iterator[Any]:
    """The tensors of a batch or of a module's output, whatever holds them."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and not isinstance(value, (torch.nn.Module, type)):
        if isinstance(value, Mapping):
            value = list(value.values())
        elif not isinstance(value, (list, tuple)):
            value = list(getattr(value, "__dict__", {}).values())
        for item in value[:256]:
            yield from tensors_in(item, depth - 1)
