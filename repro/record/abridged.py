"""Records a large model in a few megabytes, where whole tensors would take gigabytes.

A large tensor is kept as a sample of its elements, exactly, and a random projection of all of them, in which a wrong
value anywhere shows. The reference must start each step from the ranks' very weights, so after a step only the sampled
elements keep their update, and the others go back to where they began.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from ..core.trace import Step, Stored, TraceWriter
from . import projection
from .recorder import Recorder
from .strategies import dtensor

# A cell writes about 30 copies of its model. Up to this many parameters, those come to half a gigabyte.
LARGEST_WHOLE_MODEL = 4_000_000
_SAMPLE = 1024


@functools.lru_cache(maxsize=None)
def _sampled(count: int) -> Any:
    """One element from each of equal stretches, the same in every process."""
    stretch = count // _SAMPLE
    within = torch.randint(stretch, (_SAMPLE,), generator=torch.Generator().manual_seed(count), device="cpu")
    return torch.arange(_SAMPLE, device="cpu") * stretch + within


def _weight_of_the_sample(count: int) -> float:
    """So that it stands for the whole tensor in a norm. A power of two, which rounds nothing."""
    return 2.0 ** round(math.log2(count / _SAMPLE) / 2)


def _stored_values(stored: Stored) -> Any:
    # Not from_numpy: old torch beside new numpy cannot convert. frombuffer came in torch 1.10.
    dtype = getattr(torch, stored.dtype)
    if hasattr(torch, "frombuffer"):
        return torch.frombuffer(stored.load(), dtype=dtype).view(stored.shape)
    return torch.tensor(stored.load().tolist(), dtype=dtype).view(stored.shape)


class AbridgingRecorder(Recorder):
    """For a model of up to ``LARGEST_WHOLE_MODEL`` parameters, it is the plain recorder."""

    def __init__(self, trace: TraceWriter, model: Any) -> None:
        super().__init__(trace)
        self._abridges = sum(parameter.numel() for parameter in model.parameters()) > LARGEST_WHOLE_MODEL
        self._first_weights: dict[str, Any] = {}

    def abridged(self, tensor: Any) -> Any:
        if not self._is_large(tensor):
            return tensor
        flat = (tensor.to_dense() if tensor.is_sparse else tensor).detach().reshape(-1)
        sample = flat[_sampled(len(flat))].double() * _weight_of_the_sample(len(flat))
        return torch.cat([sample, projection.by_index(flat, torch.float64)])  # float32 would exceed the bounds

    def store(self, tensor: Any) -> Stored:
        return super().store(self.abridged(tensor))

    def as_stored(self, stored: Stored, own: Any) -> Any:
        """A tensor like ``own``, with the values that were stored, and its own where none was."""
        if not own.numel():
            return own
        values = _stored_values(stored)
        if not self._is_large(own):
            return (torch.view_as_complex(values) if own.is_complex() else values).to(own.device, own.dtype)
        sample = values[:_SAMPLE] / _weight_of_the_sample(own.numel())
        dense = own.to_dense() if own.is_sparse else own.detach().clone()
        return dense.put_(_sampled(own.numel()).to(own.device), sample.to(dense))

    def _is_large(self, tensor: Any) -> bool:
        return self._abridges and tensor.numel() > 2 * _SAMPLE and not tensor.is_complex()

    def _begin(self, optimizer: Any) -> Step:
        for name, parameter in self.parameters.items():
            if name not in self._first_weights and self._is_large(parameter) and parameter.requires_grad:
                self._first_weights[name] = _local(parameter)[0].to("cpu", copy=True)
        return super()._begin(optimizer)

    def _finish(self, optimizer: Any, begun: Step) -> None:
        for name, first in self._first_weights.items():
            local, start = _local(self.parameters[name])
            indices = _sampled(self.parameters[name].numel()) - start
            indices = indices[(indices >= 0) & (indices < local.numel())].to(local.device)
            updated = local.take(indices)
            local.copy_(first).put_(indices, updated)
        super()._finish(optimizer, begun)


def _local(parameter: Any) -> tuple[Any, int]:
    """The elements that this rank holds, and where they start in the whole."""
    if not hasattr(parameter, "to_local"):
        return parameter.data, 0
    return parameter.detach().to_local(), dtensor.flat_part(parameter)[1]
