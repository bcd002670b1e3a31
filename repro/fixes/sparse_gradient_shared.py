"""Fix for sparse-gradient-shared.

The values of an embedding's sparse gradient are a view of the gradient of its output, and autograd stores them in
``.grad`` without a copy. DDP then divides ``.grad`` in place, while another branch has yet to read that memory. So a
sparse gradient is copied on its way to ``.grad``.

Upstream: no report found. pytorch#33427 dropped the copy.
Versions: tested on torch 2.13 and 2.16.
"""

from __future__ import annotations

from typing import Any

import torch

from .shared.patching import Cure, Patches, apply_and_undo
from .shared.wrappers import after_each_new_reducer, existing_wrappers


def _copy_if_sparse(gradient: Any) -> Any:
    return gradient.clone() if gradient is not None and gradient.is_sparse else None


@Cure
def copy_sparse_gradients(patches: Patches) -> None:
    def add_hooks(ddp: Any) -> None:
        for module in ddp.module.modules():
            # DDP accepts a sparse gradient from these modules alone.
            if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)) and module.sparse:
                for parameter in module.parameters(recurse=False):
                    if parameter.requires_grad:
                        patches.callback(parameter.register_hook(_copy_if_sparse).remove)

    after_each_new_reducer(patches, add_hooks)
    for ddp in existing_wrappers():
        add_hooks(ddp)


apply, undo = apply_and_undo("sparse-gradient-shared", copy_sparse_gradients)
