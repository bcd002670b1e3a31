"""Measures the traits of a workload's sparse gradients, for which DDP has code of its own."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from ...core.cell import Precision
from ...fixes.shared.engine import accumulator_of
from .workload import Workload, autocast


def _gradients(workload: Workload, precision: Precision) -> list[Any]:
    """Those of the first batch, dense."""
    workload.zero_grad(set_to_none=True)
    with autocast(precision, str(next(workload.parameters()).device)):
        loss = workload(0)[0]
    loss.backward()
    return [p.grad.to_dense() if p.grad.is_sparse else p.grad for p in workload.parameters() if p.grad is not None]


def _shares_a_sparse_gradient(workload: Workload, precision: Precision) -> bool:
    """Whether halving each sparse gradient as it arrives, in place as DDP does, changes anything else."""
    wanted = _gradients(workload, precision)
    reached = [parameter for parameter in workload.parameters() if parameter.grad is not None]
    accumulators, hooks = [], []  # a hook lives only as long as its node
    for parameter, gradient in zip(reached, wanted):
        if parameter.grad.is_sparse:
            gradient.div_(2)
            accumulators.append(accumulator_of(parameter))
            hooks.append(accumulators[-1].register_hook(lambda *_, parameter=parameter: _halve(parameter)))
    seen = _gradients(workload, precision)
    for hook in hooks:
        hook.remove()
    return not all(map(torch.allclose, seen, wanted))


def _halve(parameter: Any) -> None:
    parameter.grad.div_(2)


def sparse_traits(workload: Workload) -> dict[str, bool]:
    """After a backward. DDP expects a sparse gradient of each embedding that has ``sparse=True``."""
    layers = [layer for layer in workload.modules() if isinstance(layer, (torch.nn.Embedding, torch.nn.EmbeddingBag))]
    gradients = [layer.weight.grad for layer in layers if layer.sparse and layer.weight.requires_grad]
    traits = {
        "sparse": bool(gradients) or any(p.grad is not None and p.grad.is_sparse for p in workload.parameters()),
        "sparse_layer_gets_no_gradient": any(gradient is None for gradient in gradients),
        "sparse_layer_gets_dense_gradient": any(each is not None and not each.is_sparse for each in gradients),
    }
    if traits["sparse"] and next(workload.parameters()).device.type == "cpu":  # only gloo reduces them
        traits["shares_a_sparse_gradient"] = _shares_a_sparse_gradient(workload, Precision.FP32)
        with contextlib.suppress(RuntimeError):  # a user's model need not run in bf16
            traits["shares_a_sparse_gradient_under_autocast"] = _shares_a_sparse_gradient(workload, Precision.BF16)
    return traits
