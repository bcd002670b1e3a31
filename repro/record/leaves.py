"""Finds the tensors at the ends of an autograd graph, without running a backward."""

from __future__ import annotations

from typing import Any, Iterable

import torch


def leaves_behind(roots: Iterable[Any], kind: Any = torch.nn.Parameter) -> list[Any]:
    """The parameters that a backward from these tensors would reach, in an order that only the graph decides."""
    # A pipeline of torch 2.16 may keep only the GradientEdge of an output.
    nodes, seen, leaves = [root.grad_fn if torch.is_tensor(root) else root.node for root in roots], set(), []
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes.extend(following for following, _ in node.next_functions)
            if isinstance(getattr(node, "variable", None), kind):
                leaves.append(node.variable)
    return leaves
