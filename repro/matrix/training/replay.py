"""One device trains on what the ranks trained on, with no DDP, checkpointing, framework or ``.grad`` accumulation."""

from __future__ import annotations

import contextlib
import itertools
import math
from dataclasses import dataclass
from typing import Any, Iterator, Sequence

import torch

from ...core.cell import Cell, Precision, Strategy, UnevenInputs
from ...core.events.matrix import NoLargeBatch, RoundingMeasured
from ...core.gradient_sum import GradientSum
from ...core.trace import Step, TraceWriter
from ...record.reference import Reference
from .batch_values import values_of
from .plan import WINDOWS, ranks_training
from .workload import Workload, autocast, map_tensors, parameters_of

_LONGEST_REASON = 200
# The share by which a weight is changed to see what rounding does to the gradients. In 16 bits it is one rounding.
# In float32 it is a hundred, so that it also crosses the kinks, such as ReLU's, that a rounding crosses only by chance.
_NUDGE = {Precision.FP32: 1e-5, Precision.FP16: 2.0**-11, Precision.BF16: 2.0**-8}


@dataclass(frozen=True)
class _Scale:
    """The gradient is ``weight`` times the mean. The factor ``of_the_scaler`` is only for the length of a backward."""

    of_the_scaler: float
    weight: float


class CellReplay:
    def __init__(self, workload: Workload, cell: Cell, device: str, reference: Reference) -> None:
        self._workload, self._cell, self._device, self._reference = workload, cell, device, reference
        self._optimizers = workload.optimizers()
        self._dtypes = {name: parameter.dtype for name, parameter in reference.parameters.items()}

    def run(self, large_batch: TraceWriter | None, in_reverse: bool = False) -> None:
        """``in_reverse`` turns each step's micro-batches round, which a model that keeps state cannot hide."""
        for window, phase in itertools.product(range(WINDOWS), range(self._workload.phases)):
            indices, weight = self._micro_batches(window)
            theirs = next(iter(self._reference.theirs), Step({}))
            batches = list(map(self._workload.batch, indices[::-1] if in_reverse else indices))
            scale = _Scale(theirs.loss_scale, weight)
            with self._weights_as_gathered(torch.bfloat16):
                gradients = self._gradients(batches, phase, scale)
            if large_batch:
                large_batch.write(self._as_one_batch(large_batch, indices, phase, scale, gradients))
                self._measure_rounding(indices, phase, scale, gradients)
            self._step(phase, gradients, theirs.skipped)

    def _micro_batches(self, window: int) -> tuple[list[int], float]:
        """Those of the ranks that still train, and the weight of their mean. Under ``join``, a rank that has run out
        counts as a gradient of zero."""
        world, training = self._cell.world_size, ranks_training(self._cell, window)
        size = self._cell.accumulate_grad_batches * world
        indices = [index for index in range(window * size, (window + 1) * size) if index % world < training]
        return indices, training / world if self._cell.uneven_inputs is UnevenInputs.JOIN else 1.0

    @contextlib.contextmanager
    def _weights_as_gathered(self, held_as: Any) -> Iterator[None]:
        """A sharded model gathers its weights in bf16, also those that autocast would leave alone."""
        in_bf16 = self._cell.strategy is not Strategy.DDP and self._cell.precision is Precision.BF16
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

    def _measure_rounding(self, indices: Sequence[int], phase: int, scale: _Scale, exact: GradientSum) -> None:
        """Another stack rounds otherwise. How much that moves the gradients depends on the model, so it is tried."""
        trace, batches = self._reference.trace, list(map(self._workload.batch, indices))
        try:
            read = trace.store(values_of(batches))
            with self._weights_nudged() as nudge, self._weights_as_gathered(torch.bfloat16):
                nudged = self._gradients(batches, phase, scale)
        except Exception:
            if not self._cell.has_own_workload:
                raise
            return  # the verdict does not need it, and compare will say that it has no numbers
        moved = {}
        for name, total in exact.totals.items():
            if total is not None:
                other = nudged.totals[name]
                moved[name] = float(self._reference.abridged(total if other is None else total - other).norm())
        if all(map(math.isfinite, moved.values())):
            trace.write(RoundingMeasured(read, nudge, moved))

    @contextlib.contextmanager
    def _weights_nudged(self) -> Iterator[float]:
        """Each goes up or down at random. Yields the share by which."""
        weights = [parameter.data for parameter in self._workload.parameters() if parameter.is_floating_point()]
        nudge = max([_NUDGE[self._cell.precision], *(torch.finfo(weight.dtype).eps for weight in weights)])
        exact = [weight.to("cpu", copy=True) for weight in weights]
        generator = torch.Generator().manual_seed(self._reference.trace.steps)
        try:
            for weight in weights:
                signs = torch.randint(2, weight.shape, generator=generator, dtype=torch.int8, device="cpu") * 2 - 1
                weight.mul_(1 + nudge * signs.to(weight))
            yield nudge
        finally:
            for weight, values in zip(weights, exact):
                weight.copy_(values)

    def _trained_by(self, phase: int) -> dict[str, Any]:
        owned = set(map(id, parameters_of(self._optimizers[phase])))
        return {name: parameter for name, parameter in self._reference.parameters.items() if id(parameter) in owned}

    def _gradients(self, batches: Sequence[Any], phase: int, scale: _Scale) -> GradientSum:
        """The gradient of the mean loss over ``batches``."""
        parameters = self._trained_by(phase)
        gradients = GradientSum(parameters)
        # Half precision rounds by the size of the loss, so that is scaled as on a rank, and the rest after.
        share = min(len(batches), self._cell.accumulate_grad_batches)
        rest = scale.of_the_scaler * len(batches) / share / scale.weight
        for batch in batches:
            with self._workload.phase(self._optimizers, phase):
                with autocast(self._cell.precision, self._device):
                    losses = self._workload.losses(batch, phase)
                for loss in losses:
                    scaled = loss / share * scale.of_the_scaler
                    parts = torch.autograd.grad(scaled, list(parameters.values()), retain_graph=True, allow_unused=True)
                    for name, part in zip(parameters, parts):
                        if part is not None:
                            part = part.to(self._dtypes[name]) / rest
                            gradients.add(name, part, float(part.norm()))
        return gradients
