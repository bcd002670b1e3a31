"""Arranges the ranks' records by pass over a DataLoader, for the rules of this package, and words their advice."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ....core.events.backward import BackwardRan
from ....core.events.data import BatchDrawn, PassBegan
from ....core.trace import Trace
from ...evidence import Evidence, derived

# Of a loader's batches. A script that skips the other ranks' batches trains on half at most, and one that prefetches
# or drops a bad batch on nearly all.
_TRAINED_ON = 0.7
# Real data has some duplicates of its own. Below this share of distinct samples, a rank repeats them on purpose.
MOSTLY_DISTINCT = 0.95
# Of the indices of one step. Two copies of each sample leave half of them distinct, and chance nearly all.
_COPIED = 0.75


@dataclass(frozen=True)
class Epoch:
    """One pass over a loader on one rank. ``step`` is the number of the first optimizer step that it feeds."""

    step: int
    began: PassBegan
    batches: list[BatchDrawn] = field(default_factory=list)


def repeats(by_rank: Iterable[Iterable[object]]) -> int:
    """How many of the ranks' items another rank has too."""
    distinct = list(map(set, by_rank))
    return sum(map(len, distinct)) - len(set().union(*distinct))


@derived
def passes(evidence: Evidence) -> list[dict[int, list[Epoch]]]:
    """For each rank, by loader."""
    found: list[dict[int, list[Epoch]]] = []
    for trace in evidence.traces:
        found.append(defaultdict(list))
        for moment in trace.moments:
            event = moment.event
            if isinstance(event, PassBegan):
                found[-1][event.loader].append(Epoch(moment.step + 1, event))
            elif isinstance(event, BatchDrawn):
                found[-1][event.loader][event.epoch - 1].batches.append(event)
    return found


def _trained_on_in_full(trace: Trace) -> set[int]:
    """The loaders with about one backward for each batch, whose rows all reach the model."""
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
    return {
        loader for loader in drawn if used[loader] >= _TRAINED_ON * drawn[loader] and widest[loader] >= rows[loader]
    }


@derived
def training_epochs(evidence: Evidence) -> list[tuple[Epoch, ...]]:
    """Each pass that all ranks began over a loader that they train on in full, with every rank's record of it."""
    found: list[tuple[Epoch, ...]] = []
    for loader in sorted(set.intersection(*map(_trained_on_in_full, evidence.traces))):
        found += zip(*(of_rank[loader] for of_rank in passes(evidence)))
    return found


def repeats_on_purpose(epochs: Sequence[Epoch]) -> bool:
    """Whether the sampler means a sample to come more than once: on one rank, or in copies for several in one step.

    Repeated augmentation and GRPO make such copies. So does a script that forgot to shard, but its ranks each go
    through the whole dataset.
    """
    began = epochs[0].began
    for epoch in epochs:
        samples = [sample for batch in epoch.batches for sample in batch.indices or batch.rows]
        if began.replacement or len(set(samples)) < MOSTLY_DISTINCT * len(samples):
            return True
    first = [index for epoch in epochs for batch in epoch.batches[:1] for index in batch.indices]
    # Sharded, the ranks draw the dataset once between them. Unsharded, they draw it twice or more.
    sharded = len(first) * (began.length or 0) < 1.5 * (began.samples or 0)
    return len(set(first)) < _COPIED * len(first) and (began.dealt > 1 or (sharded and not began.sharding.plain))


def advice_for(began: PassBegan, same_order: bool) -> str:
    """The one cure that this script lacks, where its loader gives the ranks the same samples."""
    if began.iterable:
        return (
            "Split the stream by rank in its __iter__, after any shuffle and with one seed for that on every rank. If "
            "it draws at random, add the rank to its seed. No DistributedSampler can split an iterable dataset."
        )
    if began.dealt > 1:
        return "Give the sampler one seed on every rank, so that accelerate deals out the batches of one order."
    if not began.sharding.replicas and began.in_lightning:  # which would otherwise have put one in
        return "Remove use_distributed_sampler=False, so that Lightning shards the loader, or shard it yourself."
    if not began.sharding.replicas:
        return "Give the loader a DistributedSampler, or have its own sampler shuffle with one seed and slice by rank."
    if same_order:
        return "Leave the DistributedSampler's num_replicas and rank at their defaults, the global ones."
    return "Give the sampler, and any shuffle or split of its dataset, the same seed and epoch on every rank."
