"""Records one device as it repeats what the ranks did. A cell and a reproduction both have their reference here."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, Sequence

import torch

from ..core.trace import Step, Trace, TraceWriter
from .abridged import AbridgingRecorder


class Reference(AbridgingRecorder):
    """Keeps one device on the ranks' path, so that each step is judged alone and rounding does not build up.

    A step starts from the weights that the ranks had. It records its own gradients, and then updates with theirs,
    because Adam would magnify the rounding between the two. Of the ranks that hold a parameter, the first counts:
    the stages of a pipeline each hold a part.
    """

    def __init__(self, trace: TraceWriter, model: Any, ranks: Sequence[Trace]) -> None:
        super().__init__(trace, model)
        self.norms: Mapping[str, float] = {}  # for the next step, if its caller knows them
        self._ranks = ranks
        self.watch(model)
        self._take_their_weights()
        self._own_weights = self._weights()

    @property
    def theirs(self) -> list[Step]:
        """The ranks' records of the step that comes next."""
        return [rank.steps[self.trace.steps] for rank in self._ranks if self.trace.steps < len(rank.steps)]

    def skip(self, optimizer: Any) -> None:
        """Record a step without an update, as the ranks' gradient scaler did."""
        self._finish(optimizer, self._begin(optimizer))

    def stepped(self, optimizer: Any, step: Step) -> None:
        self._own_weights = dict(step.after)
        self._take_their_weights()

    def _begin(self, optimizer: Any) -> Step:
        # Not the weights that it was given: those of its own last update show a change between the ranks' steps.
        step = dataclasses.replace(super()._begin(optimizer), before=self._own_weights, norms=self.norms)
        for theirs in reversed(self.theirs):
            for name in theirs.gradients.keys() & step.gradients.keys():
                stored, parameter = theirs.gradients[name], self.parameters[name]
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradient = self.as_stored(stored, own) if stored else None
                if gradient is not None and own.is_sparse:  # SparseAdam takes no other kind
                    gradient = gradient.to_sparse(own.sparse_dim())
                parameter.grad = gradient
        return step

    def _take_their_weights(self) -> None:
        for theirs in reversed(self.theirs):
            for name in theirs.before.keys() & self.parameters.keys():
                self.parameters[name].data.copy_(self.as_stored(theirs.before[name], self.parameters[name]))
