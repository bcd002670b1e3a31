"""Sending values from a rank that still trains to those that have joined."""

from __future__ import annotations

import numbers
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Joinable
from torch.utils._pytree import tree_flatten, tree_map

_JOIN_BROADCAST_BYTES = 250 * 2**20  # the size of the pieces in which DDP broadcasts the weights


def broadcast_from(leader: int, joinable: Joinable, value: Any) -> Any:
    """The leader's ``value``: lists, tuples and dicts of anything. Its dense tensors travel without being pickled."""
    group, device = joinable.join_process_group, torch.device(joinable.join_device)
    sends, dense = group.rank() == leader, []

    def outline(leaf: Any) -> Any:
        if not torch.is_tensor(leaf) or leaf.device.type != device.type:
            return leaf
        if leaf.is_sparse:
            return leaf.detach().cpu()
        dense.append(leaf.detach().to(device))
        return torch.empty_like(leaf, device="meta")  # a shape and a memory format, without values

    def allocate(leaf: Any) -> Any:
        if torch.is_tensor(leaf) and leaf.is_meta:
            dense.append(torch.empty_like(leaf, device=device))
            return dense[-1]
        return leaf.to(device) if torch.is_tensor(leaf) and leaf.is_sparse else leaf

    message = [tree_map(outline, value) if sends else None]
    dist.broadcast_object_list(message, dist.get_global_rank(group, leader), group, device)
    value = value if sends else tree_map(allocate, message[0])
    if dense:
        dist._broadcast_coalesced(group, dense, _JOIN_BROADCAST_BYTES, leader)
    return value


def data_only(value: Any) -> Any:
    """Puts ``...`` in place of functions and other objects, which may not be picklable and are each rank's own."""
    kinds = (numbers.Number, str, type(None), torch.Tensor)
    return tree_map(lambda leaf: leaf if isinstance(leaf, kinds) else ..., value)


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """The learning rate and so on of an optimizer's parameter group."""
    return data_only({name: value for name, value in group.items() if name != "params"})


def overwritten(own: Any, data: Any) -> Any:
    """``own`` with the values that ``data_only`` gave on another rank."""
    if data is ...:
        return own
    if isinstance(own, dict) and isinstance(data, dict):
        return {name: overwritten(own.get(name), value) for name, value in data.items()}
    if isinstance(own, list) and isinstance(data, list) and len(own) == len(data):
        return list(map(overwritten, own, data))
    # The script may hold a tensor learning rate and change it in place. But a view is one entry of its table of rates.
    if torch.is_tensor(own) and torch.is_tensor(data) and own.shape == data.shape and not own._is_view():
        own.detach().copy_(data)
        return own
    return own if any(leaf is ... for leaf in tree_flatten(data)[0]) else data
