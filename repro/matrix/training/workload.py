"""A model with its data, losses and optimizers: all that the drivers and the reference share."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any, Callable, ContextManager, Iterator, Mapping, Sequence

import torch
from torch import nn

from ...core.cell import Checkpointing, Precision


def autocast(precision: Precision, device: str) -> ContextManager[Any]:
    if precision is Precision.FP32:
        return contextlib.nullcontext()
    dtype = torch.bfloat16 if precision is Precision.BF16 else torch.float16
    return torch.autocast(torch.device(device).type, dtype)


def map_tensors(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply ``function`` to the tensors at each place in batches of one shape."""
    if isinstance(first, torch.Tensor):
        return function(first, *others)
    if isinstance(first, Mapping):
        mapped = {key: map_tensors(function, first[key], *(other[key] for other in others)) for key in first}
        with contextlib.suppress(TypeError):  # a tokenizer's output keeps its attribute access
            return type(first)(mapped)  # type: ignore[call-arg]
        return mapped
    if isinstance(first, (list, tuple)):
        items = [map_tensors(function, *group) for group in zip(first, *others)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    return first


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Workload(nn.Module):
    """The module that DDP wraps. It looks its batch up by number, so that no framework can cast or reorder it.

    Each optimizer is a phase of a step, with ``losses_per_phase`` losses that each get a backward. Whatever ``losses``
    returns after those gets none.
    """

    phases = 1
    losses_per_phase = 1
    toggles = False  # whether the other optimizers' parameters are frozen during a phase
    accepts_loss_kwargs = False  # the HF Trainer reads this.

    def __init__(self, model: Any, batches: Sequence[Any]) -> None:
        super().__init__()
        self.model = model
        self.batches = batches

    def losses(self, batch: Any, phase: int) -> tuple[Any, ...]:
        raise NotImplementedError

    def optimizers(self) -> list[Any]:
        # Momentum and decay make a wrong step, or a zero in place of a missing gradient, show in the weights.
        groups = self.model.children() if self.phases > 1 else [self.model]
        return [torch.optim.SGD(group.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01) for group in groups]

    def batch(self, index: int) -> Any:
        device = next(self.parameters()).device
        return map_tensors(lambda tensor: tensor.to(device, copy=True), self.batches[index % len(self.batches)])

    def row(self, index: int) -> dict[str, Any]:
        """What the HF Trainer's dataset holds for this batch."""
        return {"index": index}

    def forward(self, index: Any, phase: int = 0, only: int | None = None) -> tuple[Any, ...]:
        losses = self.losses(self.batch(int(index)), phase)
        return losses if only is None else (losses[only], *losses[self.losses_per_phase :])

    @contextlib.contextmanager
    def phase(self, optimizers: Sequence[Any], phase: int) -> Iterator[None]:
        """Freeze what the workload freezes while this optimizer trains."""
        frozen = []
        for index, optimizer in enumerate(optimizers):
            if self.toggles and index != phase:
                frozen += parameters_of(optimizer)
        for parameter in frozen:
            parameter.requires_grad_(False)
        yield
        for parameter in frozen:
            parameter.requires_grad_(True)

    def _checkpointers(self) -> list[tuple[Any, str]]:
        """The outermost modules with transformers' switch, which 5.x renamed, and the switch's name."""

        def search(module: Any) -> Iterator[tuple[Any, str]]:
            names = ("activation_checkpointing", "gradient_checkpointing")
            name = next((name for name in names if hasattr(module, f"{name}_enable")), None)
            if name is None:
                for child in module.children():
                    yield from search(child)
            elif getattr(module, "supports_gradient_checkpointing", True):
                yield module, name

        return list(search(self.model))

    @property
    def can_checkpoint(self) -> bool:
        found = [getattr(module, f"{name}_enable") for module, name in self._checkpointers()]
        # Before transformers 4.35 the switch takes no arguments, so it cannot choose reentrance.
        return bool(found) and all(inspect.signature(enable).parameters for enable in found)

    def checkpoint(self, kind: Checkpointing) -> None:
        if kind is not Checkpointing.NONE:
            self._enable_checkpointing({"use_reentrant": kind is Checkpointing.REENTRANT})

    def _enable_checkpointing(self, options: Mapping[str, bool]) -> None:
        for module, name in self._checkpointers():
            getattr(module, f"{name}_enable")(dict(options))

    def activation_checkpointing_enable(self, activation_checkpointing_kwargs: Mapping[str, bool], **_: Any) -> None:
        """What the HF Trainer calls."""
        self._enable_checkpointing(activation_checkpointing_kwargs)

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: Mapping[str, bool], **_: Any) -> None:
        """What older releases of the HF Trainer call."""
        self._enable_checkpointing(gradient_checkpointing_kwargs)
