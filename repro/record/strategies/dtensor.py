"""Which elements of a DTensor this rank holds, and which ranks hold the others."""

from __future__ import annotations

import math
from typing import Any

import torch


def _corner(tensor: Any) -> list[int] | None:
    """The index at which the local part begins. ``None`` if it is no box of the whole, as in a strided shard."""
    mesh, corner, sizes = tensor.device_mesh, [0] * tensor.dim(), list(tensor.shape)
    for axis, (placement, position) in enumerate(zip(tensor.placements, mesh.get_coordinate() or ())):
        if type(placement).__name__ == "Shard":
            size = sizes[placement.dim]
            chunk = math.ceil(size / mesh.size(axis))  # as torch.chunk deals, so the last may be short or empty
            corner[placement.dim] += min(position * chunk, size)
            sizes[placement.dim] = max(0, min(chunk, size - position * chunk))
        elif not placement.is_replicate():
            return None
    return corner if not math.prod(sizes) or sizes == list(tensor._local_tensor.shape) else None


def flat_part(tensor: Any) -> tuple[Any, int, int]:
    """A plain tensor, the index of its first element in the flattened whole, and the size of the whole."""
    local, corner, total = tensor._local_tensor.detach(), _corner(tensor), math.prod(tensor.shape)
    if corner is None:
        return local, 0, local.numel()
    if not local.numel() or local.shape[1:] == tensor.shape[1:]:
        return local, sum(corner[:1]) * math.prod(tensor.shape[1:]), total
    whole = torch.zeros(tensor.shape, dtype=local.dtype, device=local.device)
    whole[tuple(slice(start, start + size) for start, size in zip(corner, local.shape))] = local
    return whole, 0, total


def ranks_of_one_copy(tensor: Any) -> tuple[int, ...]:
    """This rank, and those whose shards make one whole with its own."""
    mesh = tensor.device_mesh
    along = []
    for placement, position in zip(tensor.placements, mesh.get_coordinate()):
        along.append(position if placement.is_replicate() else slice(None))
    return tuple(mesh.mesh[tuple(along)].flatten().tolist())


def position(tensor: Any) -> tuple[int, ...]:
    """Which slice this rank holds. Ranks with the same position hold copies."""
    along = zip(tensor.placements, tensor.device_mesh.get_coordinate() or ())
    return tuple(int(coordinate) for placement, coordinate in along if not placement.is_replicate())
