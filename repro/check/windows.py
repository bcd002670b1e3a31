"""A rank's trace, arranged by optimizer step."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..core.events.backward import BackwardRan, GradientDropped
from ..core.events.data import JoinEnded, OutOfInputs
from ..core.events.updates import Clipped, StepBegan
from ..core.sketches import present
from ..core.trace import Step, Trace

# Steps have the same names again and again, so they share one set.
_as_set = functools.lru_cache(maxsize=256)(frozenset[str])


@dataclass(frozen=True, eq=False)
class _Sources(Mapping[str, tuple[BackwardRan, ...]]):
    """``parts`` has each backward, with the parameters in whose gradient it still is."""

    parts: tuple[tuple[BackwardRan, frozenset[str]], ...] = ()

    def __getitem__(self, name: str) -> tuple[BackwardRan, ...]:
        found = tuple([backward for backward, names in self.parts if name in names])
        if not found:
            raise KeyError(name)
        return found

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(set[str]().union(*(names for _, names in self.parts))))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def after(self, backward: BackwardRan) -> _Sources:
        kept, parts = {*backward.carried, *backward.held_back}, []
        for earlier, names in self.parts:
            if not names.isdisjoint(kept):
                parts.append((earlier, names if names <= kept else names & kept))
        return _Sources((*parts, (backward, _as_set(tuple(backward.own)))))


@dataclass(frozen=True)
class Window:
    """One optimizer step on one rank, counted from 1.

    ``backwards`` ran since the step before. ``sources`` are, for each parameter, the backwards that are still in its
    gradient, whenever they ran. ``last`` is the latest backward of all. ``joins`` is the number of ``Join`` blocks that
    had ended by then. ``position`` is that of the rank among the evidence's traces.
    """

    number: int
    step: Step
    began: StepBegan
    backwards: tuple[BackwardRan, ...]
    sources: _Sources
    last: BackwardRan | None
    clips: tuple[Clipped, ...]
    dropped: tuple[GradientDropped, ...]
    joins: int = 0
    position: int = 0

    @functools.cached_property
    def micro_batches(self) -> tuple[BackwardRan, ...]:
        """The backwards that the step applies."""
        if self.began.pieces:  # they hide which gradient goes where
            return self.backwards
        return tuple(backward for backward, names in self.sources.parts if not names.isdisjoint(self.step.gradients))

    @property
    def stepped(self) -> tuple[str, ...]:
        """The parameters that had a gradient."""
        return present(self.step.gradients)

    @property
    def leading_multipliers(self) -> list[float]:
        """What the leading term of each micro-batch's loss was multiplied by."""
        return [backward.loss.leading.gradient for backward in self.micro_batches if backward.loss.leading]


# One optimizer step, on every rank in order.
Windows = Sequence[Window]


def windows_of(trace: Trace, position: int, left_out: Collection[str | None]) -> list[Window]:
    """Without the steps of the optimizers that were built at the lines ``left_out``."""
    windows: list[Window] = []
    sources = _Sources()
    backwards: tuple[BackwardRan, ...] = ()
    clips: tuple[Clipped, ...] = ()
    dropped: tuple[GradientDropped, ...] = ()
    last, begun, joins, run_out = None, 0, 0, False
    for moment in trace.moments:
        event = moment.event
        if isinstance(event, (OutOfInputs, JoinEnded)):
            run_out = isinstance(event, OutOfInputs)
            joins += not run_out
        elif isinstance(event, BackwardRan):
            last, sources = event, sources.after(event)
            backwards += (event,)
        elif isinstance(event, Clipped):
            clips += (event,)
        elif isinstance(event, GradientDropped):
            dropped += (event,)
        elif isinstance(event, StepBegan) and begun == moment.step < len(trace.steps):
            begun += 1
            if event.built not in left_out and not run_out:  # ZeRO steps even then
                step = trace.steps[moment.step]
                number = len(windows) + 1
                windows.append(Window(number, step, event, backwards, sources, last, clips, dropped, joins, position))
                backwards, clips, dropped = (), (), ()
    return windows
