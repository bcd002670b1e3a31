"""One device trains on what the ranks trained on, with no DDP, checkpointing, framework or ``.grad`` accumulation."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch

from ..cell import Cell
from ..trace import Step, Stored, Trace, TraceWriter
from .plan import WINDOWS
from .workload import Workload, autocast, map_tensors


def _tensor(stored: Stored, like: Any) -> Any:
    # Not from_numpy: old torch beside new numpy cannot convert.
    values = torch.frombuffer(stored.load(), dtype=getattr(torch, stored.dtype)) if like.numel() else like
    values = values.view(stored.shape)
    return (torch.view_as_complex(values) if like.is_complex() else values).to(like)


class Reference:
    """Each step starts from the weights that rank 0 recorded, so that rounding does not build up."""

    def __init__(self, workload: Workload, cell: Cell, device: str, recorded: Trace) -> None:
        self._workload, self._cell, self._device, self._recorded = workload.to(device), cell, device, recorded
        self._parameters = dict(workload.model.named_parameters())
        self._optimizers = workload.optimizers()

    def write(self, replay: TraceWriter, large_batch: TraceWriter | None, backwards: bool = False) -> None:
        """``backwards`` takes a step's micro-batches in reverse, which a model that keeps state cannot hide."""
        size = self._cell.accumulate_grad_batches * self._cell.world_size
        for number in range(WINDOWS * self._workload.phases):
            window, phase = divmod(number, self._workload.phases)
            recorded = self._recorded.steps[number] if number < len(self._recorded.steps) else Step({})
            # From the second step this is the reference's own last update, so a change between steps shows.
            before = self._weights(replay) if number else {}
            self._load(recorded.before)
            before = before or self._weights(replay)

            batches = [self._workload.batch(window * size + index) for index in range(size)]
            gradients, norms = self._gradients(batches[::-1] if backwards else batches, phase, recorded.loss_scale)
            stored = _store(replay, gradients)
            if large_batch:
                self._write_large_batch(large_batch, range(window * size, (window + 1) * size), phase, recorded, norms)
            if not recorded.skipped:
                self._update(phase, recorded.gradients or stored)
            replay.step(Step(stored, before, self._weights(replay), norms, phase))

    def _write_large_batch(
        self, trace: TraceWriter, indices: range, phase: int, recorded: Step, norms: Mapping[str, float]
    ) -> None:
        try:
            batch = map_tensors(lambda *parts: torch.cat(parts), *map(self._workload.batch, indices))
            gradients = self._gradients([batch], phase, recorded.loss_scale)[0]
        except Exception as error:
            if not self._cell.has_own_workload:
                raise
            trace.event("impossible", reason=f"{type(error).__name__}: {error}"[:200])
        else:
            trace.step(Step(_store(trace, gradients), norms=norms))

    def _weights(self, trace: TraceWriter) -> dict[str, Stored]:
        return {name: trace.store(parameter) for name, parameter in self._parameters.items()}

    def _load(self, weights: Mapping[str, Stored]) -> None:
        with torch.no_grad():
            for name, parameter in self._parameters.items():
                if name in weights:
                    parameter.copy_(_tensor(weights[name], parameter))

    def _trained_by(self, phase: int) -> dict[str, Any]:
        owned = {id(p) for group in self._optimizers[phase].param_groups for p in group["params"]}
        return {name: parameter for name, parameter in self._parameters.items() if id(parameter) in owned}

    def _gradients(
        self, batches: Sequence[Any], phase: int, loss_scale: float
    ) -> tuple[dict[str, Any], dict[str, float]]:
        """The gradient of the mean loss over ``batches``, and the sum of the norms of its parts."""
        parameters = self._trained_by(phase)
        totals: dict[str, Any] = dict.fromkeys(parameters)
        norms = dict.fromkeys(parameters, 0.0)
        # Half precision rounds by the size of the loss, so that is scaled as on a rank, and the rest after.
        share = min(len(batches), self._cell.accumulate_grad_batches)
        rest = loss_scale * len(batches) / share
        for batch in batches:
            with self._workload.phase(self._optimizers, phase):
                with autocast(self._cell.precision, self._device):
                    losses = self._workload.losses(batch, phase)
                for loss in losses:
                    parts = torch.autograd.grad(
                        loss / share * loss_scale, list(parameters.values()), retain_graph=True, allow_unused=True
                    )
                    for name, part in zip(parameters, parts):
                        if part is not None:
                            part = part / rest
                            norms[name] += float(part.norm())
                            totals[name] = part if totals[name] is None else totals[name] + part
        return totals, norms

    def _update(self, phase: int, gradients: Mapping[str, Stored | None]) -> None:
        """Step on the ranks' own gradients: Adam would magnify the rounding between theirs and ours."""
        for name, parameter in self._trained_by(phase).items():
            stored = gradients.get(name)
            parameter.grad = _tensor(stored, parameter) if stored else None
        self._optimizers[phase].step()


def _store(trace: TraceWriter, gradients: Mapping[str, Any]) -> dict[str, Stored | None]:
    return {name: None if gradient is None else trace.store(gradient) for name, gradient in gradients.items()}
