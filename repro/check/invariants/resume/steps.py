"""A rank's trace from a launch of ``check-resume``, arranged by optimizer step, and the pairs that are compared."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ....catalogue import Bug
from ....core.events.data import BatchDrawn, PassBegan
from ....core.events.resume import DatasetRead, MicroBatch, Saved, StateSeen
from ....core.stored import Stored
from ....core.trace import Trace
from ...finding import Finding


@dataclass(frozen=True)
class Batch:
    """A micro-batch. ``drawn`` has the batch that each loader for training had given last, and that loader's pass.
    ``datasets`` has some samples of each of those loaders, where they could be read.

    A framework may draw a batch or a window ahead, but does so alike in both launches.
    """

    seen: MicroBatch
    drawn: tuple[tuple[BatchDrawn, PassBegan], ...]
    datasets: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class TrainingStep:
    """``number`` counts the steps of its launch from 1."""

    number: int
    state: StateSeen
    gradients: Mapping[str, Stored | None]
    batches: tuple[Batch, ...]


def _identity(began: PassBegan) -> tuple[str, int]:
    """A resumed launch makes its passes in another order, and a framework builds new loaders to skip batches."""
    return began.location or "", began.samples or 0


def _for_training(trace: Trace, loaders: Mapping[int, tuple[str, int]]) -> list[tuple[str, int]]:
    """The loaders that give a batch for most steps. A thread that prefetches is not in step with training."""
    draws = {(step, loaders[drawn.loader]) for step, drawn in trace.with_steps(BatchDrawn) if not drawn.prefetched}
    counts = collections.Counter(loader for _, loader in draws)
    optimizers = {state.optimizer.number for state in trace.of(StateSeen)}
    return sorted(loader for loader, count in counts.items() if 2 * count * len(optimizers) > len(trace.steps))


def steps_of(trace: Trace) -> list[TrainingStep]:
    identities = {began.loader: _identity(began) for began in trace.of(PassBegan)}
    training, steps = _for_training(trace, identities), list[TrainingStep]()
    passes: dict[int, PassBegan] = {}
    latest: dict[tuple[str, int], tuple[BatchDrawn, PassBegan]] = {}
    batches: list[Batch] = []
    datasets = {identities[read.loader]: read.samples for read in trace.of(DatasetRead)}
    for moment in trace.moments:
        event = moment.event
        if isinstance(event, PassBegan):
            passes[event.loader] = event
        elif isinstance(event, BatchDrawn):
            latest[_identity(passes[event.loader])] = event, passes[event.loader]
        elif isinstance(event, MicroBatch):
            fed_by = [loader for loader in training if loader in latest]
            drawn = tuple(latest[loader] for loader in fed_by)
            batches.append(Batch(event, drawn, tuple(datasets.get(loader, ()) for loader in fed_by)))
        elif isinstance(event, StateSeen) and len(steps) == moment.step < len(trace.steps):
            steps.append(TrainingStep(len(steps) + 1, event, trace.steps[moment.step].gradients, tuple(batches)))
            batches = []
    return steps


@dataclass(frozen=True, eq=False)
class RankRuns:
    """One rank's steps: ``before`` the checkpoint, those that followed it in the same launch, and the resumed ones."""

    rank: int
    before: Sequence[TrainingStep]
    unbroken: Sequence[TrainingStep]
    resumed: Sequence[TrainingStep]

    @functools.cached_property
    def pairs(self) -> list[tuple[TrainingStep, TrainingStep]]:
        return list(zip(self.unbroken, self.resumed))

    @functools.cached_property
    def first_of_each_optimizer(self) -> list[tuple[TrainingStep, TrainingStep]]:
        """Until it steps, an optimizer has what was loaded, whichever samples the others have had."""
        firsts: dict[int, tuple[TrainingStep, TrainingStep]] = {}
        for unbroken, resumed in self.pairs:
            firsts.setdefault(resumed.state.optimizer.number, (unbroken, resumed))
        return list(firsts.values())

    @property
    def first_launch(self) -> list[TrainingStep]:
        return [*self.before, *self.unbroken]


@dataclass(frozen=True)
class Checkpoint:
    """``loaded_at`` is the line that read it, if any was seen to."""

    saved: Saved
    loaded_at: str | None = None

    def lost(
        self, bug: Bug, summary: str, step: int | None = None, names: Sequence[str] = (), warning: bool = False
    ) -> Finding:
        """With the lines that saved and loaded, and the cure for the framework that saved."""
        loaded = f"{self.loaded_at} loads it" if self.loaded_at else "no line was seen to load it"
        return Finding(
            bug,
            summary,
            f"saves the checkpoint, and {loaded}",
            self.saved.location,
            step,
            tuple(names),
            advice=bug.advice_under(self.saved.framework),
            warning=warning,
        )
