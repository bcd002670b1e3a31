"""A model's weights as they were at the start, to which the replay goes back to measure what ``compare`` needs."""

from __future__ import annotations

from typing import Any

import torch

from ...core.cell import Precision
from .batch_values import values_of

# The share by which a weight is changed to see what rounding does to the gradients. In 16 bits it is one rounding.
# In float32 it is a hundred, so that it also crosses the kinks, such as ReLU's, that a rounding crosses only by chance.
_NUDGE = {Precision.FP32: 1e-5, Precision.FP16: 2.0**-11, Precision.BF16: 2.0**-8}


class FirstWeights:
    """Buffers count if they are saved with the model. The others, such as rotary frequencies, are its code.

    Those of integers, such as position ids, are left out: releases of a library save them or not at will.
    """

    def __init__(self, model: Any, precision: Precision) -> None:
        saved = model.state_dict()
        buffers = {name: each for name, each in model.named_buffers() if name in saved and each.is_floating_point()}
        parameters = {name: each for name, each in model.named_parameters() if each.is_floating_point()}
        self._copies = {name: each.detach().to("cpu", copy=True) for name, each in {**parameters, **buffers}.items()}
        self._parameters = parameters
        self.nudge = max([_NUDGE[precision], *(torch.finfo(each.dtype).eps for each in parameters.values())])

    def values(self) -> Any:
        return values_of([sorted(self._copies), self._copies])

    def restore(self) -> None:
        for name, parameter in self._parameters.items():
            parameter.data.copy_(self._copies[name])

    def nudge_each(self, seed: int) -> None:
        """Up or down, at random."""
        generator = torch.Generator().manual_seed(seed)
        for parameter in self._parameters.values():
            signs = torch.randint(2, parameter.shape, generator=generator, dtype=torch.int8, device="cpu") * 2 - 1
            parameter.data.mul_(1 + self.nudge * signs.to(parameter))
