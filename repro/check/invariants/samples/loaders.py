"""The DataLoaders that feed training, and what each gave each rank."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass

from ....core.events.backward import BackwardRan
from ....core.events.data import BatchDrawn, PassBegan
from ....core.trace import Trace
from ...evidence import Evidence, derived

# Of a loader's batches. A script that skips the other ranks' batches trains on half at most, and one that prefetches
# or drops a bad batch on nearly all.
_TRAINED_ON = 0.7
# Real data has some duplicates of its own. Below this share of distinct rows, a rank repeats samples on purpose.
MOSTLY_DISTINCT = 0.95


@dataclass(frozen=True)
class Epoch:
    """One pass over a loader on one rank. ``step`` is the number of the first optimizer step that it feeds."""

    step: int
    began: PassBegan
    rows: tuple[str, ...]

    @property
    def indices(self) -> tuple[str, ...]:
        return tuple(row.partition("|")[0] for row in self.rows)


@dataclass(frozen=True)
class TrainingLoader:
    """``epochs`` are by rank, and ``batches`` are the first rank's."""

    number: int
    epochs: tuple[tuple[Epoch, ...], ...]
    batches: tuple[tuple[str, ...], ...]

    @property
    def batch_size(self) -> int:
        return max(map(len, self.batches))


def repeats(by_rank: Sequence[Set[object]]) -> int:
    """How many of the ranks' items another rank has too."""
    return sum(map(len, by_rank)) - len(set().union(*by_rank))


def advice_for(began: PassBegan | None, same_order: bool) -> str:
    """The one cure that this script lacks, where ranks share samples. ``began`` is its loader's pass, if it has one."""
    if began is None:
        return (
            "Add the rank to the seed of batches that you draw at random, as in torch.manual_seed(seed + rank). If you "
            "read them in order, take each rank's own slice, as a DistributedSampler would."
        )
    if began.iterable:
        return (
            "Split the stream by rank in its __iter__, after any shuffle and with one seed for that on every rank. If "
            "it draws at random, add the rank to its seed. No DistributedSampler can split an iterable dataset."
        )
    if began.dealt > 1:
        return "Give the sampler one seed on every rank, so that accelerate deals out the batches of one order."
    if not began.sharding.replicas:
        return "Give the loader a DistributedSampler, or have its own sampler shuffle with one seed and slice by rank."
    if same_order:
        return "Leave the DistributedSampler's num_replicas and rank at their defaults, the global ones."
    return "Give the sampler, and any shuffle or split of its dataset, the same seed and epoch on every rank."


def _feeding_training(trace: Trace) -> set[int]:
    """Those with about one backward for each batch, whose rows all reach the model."""
    drawn: Counter[int] = Counter()
    rows: dict[int, int] = {}
    for batch in trace.of(BatchDrawn):
        drawn[batch.loader] += 1
        rows.setdefault(batch.loader, len(batch.rows))
    used: Counter[int | None] = Counter()
    widest: dict[int | None, float] = defaultdict(float)
    for backward in trace.of(BackwardRan):
        feed = backward.feed
        used[feed.loader] += 1
        widest[feed.loader] = max(widest[feed.loader], feed.first_layer.rows if feed.first_layer else math.inf)
    feeding = set()
    for loader, batches in drawn.items():
        if used[loader] >= _TRAINED_ON * batches and widest[loader] >= rows[loader]:
            feeding.add(loader)
    return feeding


def _batches(trace: Trace, loader: int) -> list[BatchDrawn]:
    return [batch for batch in trace.of(BatchDrawn) if batch.loader == loader]


def _epochs(trace: Trace, loader: int) -> tuple[Epoch, ...]:
    rows: dict[int, list[str]] = defaultdict(list)
    for batch in _batches(trace, loader):
        rows[batch.epoch] += batch.rows
    epochs: list[Epoch] = []
    for moment in trace.moments:
        if isinstance(moment.event, PassBegan) and moment.event.loader == loader:
            epochs.append(Epoch(moment.step + 1, moment.event, tuple(rows[len(epochs) + 1])))
    return tuple(epochs)


@derived
def training_loaders(evidence: Evidence) -> tuple[TrainingLoader, ...]:
    loaders = []
    for number in sorted(set.intersection(*map(_feeding_training, evidence.traces))):
        epochs = tuple(_epochs(trace, number) for trace in evidence.traces)
        batches = tuple(batch.rows for batch in _batches(evidence.traces[0], number))
        loaders.append(TrainingLoader(number, epochs, batches))
    return tuple(loaders)
