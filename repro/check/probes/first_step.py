"""Records the first step in sums that do not depend on how the model or its samples are cut between the ranks."""

from __future__ import annotations

from typing import Any, Mapping

import torch

from ...core.events.experiments import FirstStep
from .sketch import flattened, is_low_precision
from .tensors import generator_states, local

_AT_ONCE = 1 << 20  # elements: 8 MB in float64


def _sums(tensor: Any) -> tuple[float, float]:
    """Of the elements, and of their squares."""
    total = squares = 0.0
    for chunk in flattened(local(tensor)).split(_AT_ONCE):
        values = chunk.double()
        total, squares = total + float(values.sum()), squares + float(values @ values)
    return total, squares


class FirstStepProbe:
    def __init__(self) -> None:
        self._inputs: tuple[float, float] | None = None
        self._state: list[Any] = []
        self._drew: bool | None = None
        self._low_precision = False

    def model_called(self, inputs: list[Any]) -> None:
        if self._inputs is None and inputs:
            self._inputs, self._state = _sums(inputs[0]), generator_states()

    def layer_ran(self, output: Any) -> None:
        if self._drew is None and isinstance(output, torch.Tensor) and output.is_floating_point():
            self._low_precision |= is_low_precision(output)

    def backward_begins(self) -> None:
        if self._drew is None:
            self._drew = self._state != generator_states()

    def event(self, weights: Mapping[str, Any], gradients: Mapping[str, Any]) -> FirstStep:
        return FirstStep(
            inputs=self._inputs or (0.0, 0.0),
            drew_random_numbers=bool(self._drew),
            weights={name: _sums(weight)[1] for name, weight in weights.items()},
            gradients={name: _sums(gradient)[1] for name, gradient in gradients.items() if gradient is not None},
            low_precision=self._low_precision,
        )
