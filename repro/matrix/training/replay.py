"""One device trains on what the ranks trained on, with no DDP, checkpointing, framework or ``.grad`` accumulation."""

from __future__ import annotations

import contextlib
import itertools
import math
from dataclasses import dataclass
from typing import Any, Iterator, Sequence

import torch

from ...core.cell import Cell, Precision, UnevenInputs
from ...core.events.matrix import GradientsAtTheStart, NoLargeBatch
from ...core.gradient_sum import GradientSum
from ...core.trace import Step, TraceWriter
from ...record.reference import Reference
from .batch_values import values_of
from .first_weights import FirstWeights
from .plan import LOSS_SCALE, WINDOWS, batches_of, ranks_training
from .workload import Workload, autocast, map_tensors, parameters_of

_LONGEST_REASON = 200


@dataclass(frozen=True)
class _Scale:
    """The gradient is ``weight`` times the mean. The factor ``of_the_scaler`` is only for the length of a backward."""

    of_the_scaler: float
    weight: float


class CellReplay:
    """``taken`` has the batches of each step, where a loader chose them. Otherwise they are those of the plan."""

    def __init__(
        self, workload: Workload, cell: Cell, device: str, reference: Reference, taken: Sequence[list[int]] = ()
    ) -> None:
        self._taken = taken
        self._workload, self._cell, self._device, self._reference = workload, cell, device, reference
        self._optimizers = workload.optimizers()
        self._dtypes = {name: parameter.dtype for name, parameter in reference.parameters.items()}

    def run(self, large_batch: TraceWriter | None, in_reverse: bool = False) -> None:
        """``in_reverse`` turns each step's micro-batches round, which a model that keeps state cannot hide."""
        for window, phase in self._steps(len(self._taken) or WINDOWS):
            indices, weight = self._micro_batches(window)
            indices = self._taken[window] if self._taken else indices
            theirs = next(iter(self._reference.theirs), Step({}))
            batches = list(map(self._workload.batch, indices[::-1] if in_reverse else indices))
            scale = _Scale(theirs.loss_scale, weight)
            with self._weights_as_gathered(torch.bfloat16):
                gradients = self._gradients(batches, phase, scale)
            if large_batch:
                large_batch.write(self._as_one_batch(large_batch, indices, phase, scale, gradients))
            self._step(phase, gradients, theirs.skipped)

    def _micro_batches(self, window: int) -> tuple[list[int], float]:
        """Those of the ranks that still train, and the weight of their mean. Under ``join``, a rank that has run out
        counts as a gradient of zero."""
        share = ranks_training(self._cell, window) / self._cell.replicas
        return batches_of(self._cell, window), share if self._cell.uneven_inputs is UnevenInputs.JOIN else 1.0

    @contextlib.contextmanager
    def _weights_as_gathered(self, held_as: Any) -> Iterator[None]:
        in_bf16 = self._cell.gathers_in_bf16
        exact = {parameter: parameter.data for parameter in self._workload.parameters() if in_bf16}
        for parameter, values in exact.items():
            parameter.data = values.bfloat16().to(held_as)
        try:
            yield
        finally:
            for parameter, values in exact.items():
                parameter.data = values

    def _step(self, phase: int, gradients: GradientSum, skipped: bool) -> None:
        for name, parameter in self._trained_by(phase).items():
            parameter.grad = gradients.totals[name]
        self._reference.norms = gradients.norms
        if skipped:
            self._reference.skip(self._optimizers[phase])
        else:
            self._optimizers[phase].step()

    def _as_one_batch(
        self, trace: TraceWriter, indices: Sequence[int], phase: int, scale: _Scale, of_parts: GradientSum
    ) -> Step | NoLargeBatch:
        try:
            batch = map_tensors(lambda *parts: torch.cat(parts), *map(self._workload.batch, indices))
            # In bf16, an embedding's sum over all these rows would round far more than any rank's does.
            with self._weights_as_gathered(torch.float32):
                gradients = self._gradients([batch], phase, scale)
        except Exception as error:
            if not self._cell.has_own_workload:
                raise
            return NoLargeBatch(f"{type(error).__name__}: {error}"[:_LONGEST_REASON])
        stored = {}
        for name, total in gradients.totals.items():
            stored[name] = None if total is None else trace.store(self._reference.abridged(total))
        return Step(stored, norms=of_parts.norms)

    def measure_at(self, first: FirstWeights) -> None:
        """Each step's gradients once more, at the first weights, which another stack has too. Its later ones differ,
        because Adam magnifies rounding."""
        weights = self._reference.trace.store(first.values())
        for step, (window, phase) in enumerate(self._steps(WINDOWS), start=1):
            indices, weight = self._micro_batches(window)
            batches = list(map(self._workload.batch, indices))
            scale = _Scale(LOSS_SCALE if self._cell.precision is Precision.FP16 else 1.0, weight)
            read = self._reference.trace.store(values_of(batches))
            first.restore()
            with self._weights_as_gathered(torch.bfloat16):
                exact = self._gradients(batches, phase, scale)
            # Another stack rounds otherwise. How much that moves the gradients depends on the model, so it is tried.
            first.nudge_each(seed=step)
            with self._weights_as_gathered(torch.bfloat16):
                nudged = self._gradients(batches, phase, scale)
            gradients, moved = {}, {}
            for name, total in exact.totals.items():
                if total is not None:
                    other = nudged.totals[name]
                    gradients[name] = self._reference.store(total)
                    moved[name] = float(self._reference.abridged(total if other is None else total - other).norm())
            if gradients and all(map(math.isfinite, moved.values())):
                measured = GradientsAtTheStart(step, weights, read, gradients, exact.norms, first.nudge, moved)
                self._reference.trace.write(measured)

    def _steps(self, windows: int) -> Iterator[tuple[int, int]]:
        """The window and the phase of each."""
        return itertools.product(range(windows), range(self._workload.phases))

    def _trained_by(self, phase: int) -> dict[str, Any]:
        owned = set(map(id, parameters_of(self._optimizers[phase])))
        return {name: parameter for name, parameter in self._reference.parameters.items() if id(parameter) in owned}

    def _gradients(self, batches: Sequence[Any], phase: int, scale: _Scale) -> GradientSum:
        """The gradient of the mean loss over ``batches``."""
        parameters = self._trained_by(phase)
        gradients = GradientSum(parameters)
        parameters = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        # Half precision rounds by the size of the loss, so that is scaled as on a rank, and the rest after.
        share = min(len(batches), self._cell.accumulate_grad_batches)
        rest = scale.of_the_scaler * len(batches) / share / scale.weight
        for batch in batches:
            with self._workload.phase(self._optimizers, phase):
                with autocast(self._cell.precision, self._device):
                    losses = self._workload.losses(batch, phase)
                for loss in losses[: self._workload.losses_per_phase]:
                    scaled = loss / share * scale.of_the_scaler
                    parts = torch.autograd.grad(scaled, list(parameters.values()), retain_graph=True, allow_unused=True)
                    for name, part in zip(parameters, parts):
                        if part is not None:
                            part = part.to(self._dtypes[name]) / rest
                            gradients.add(name, part, float(part.norm()))
        return gradients
