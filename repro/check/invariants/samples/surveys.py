"""What the ranks' surveys of one pass show together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ....core.events.backward import BackwardRan
from ....core.events.data import PassBegan
from ....core.events.samples import PassSurveyed
from ...evidence import Evidence, derived
from .loaders import MOSTLY_DISTINCT, repeats, training_loaders

# Fewer equal samples than this may be the data's own duplicates, however clean the rest looks.
FEWEST_TELLING = 8
# The data's own duplicates fall within a rank as often as between two. This many times more between is no chance.
MORE_THAN_CHANCE = 4
_MORE_THAN_PADDING = 0.05  # of the samples. Shards that are shuffled apart share a quarter or more.


@dataclass(frozen=True)
class Surveyed:
    """``ranks`` has each rank's survey. Of the ``looked_at`` samples, ``shared`` are also another rank's.

    They are ``reordered`` if the ranks know them by different indices. A ``whole`` loader's batches are all trained on,
    where of another each rank takes a share.
    """

    began: PassBegan
    ranks: tuple[PassSurveyed, ...]
    looked_at: int
    shared: int
    reordered: bool
    whole: bool

    @property
    def has_a_sharding_sampler(self) -> bool:
        return self.began.sharding.replicas > 1 or self.began.dealt > 1

    @property
    def parts_differ(self) -> bool:
        return len({rank.part and rank.part.members for rank in self.ranks}) > 1


def _duplicates(ranks: Sequence[PassSurveyed]) -> set[str]:
    """Contents that one rank holds twice, and that so say nothing about a sample."""
    found = {""}
    for rank in ranks:
        counts = Counter(sample.content for sample in rank.samples)
        found.update(content for content, count in counts.items() if count > 1)
    return found


def _shared(ranks: Sequence[PassSurveyed], padding: int) -> tuple[int, bool]:
    duplicates, samples, contents = _duplicates(ranks), [], []
    for rank in ranks:
        samples.append({sample for sample in rank.samples if sample.content not in duplicates})
        contents.append({sample.content for sample in samples[-1]})
    in_place, anywhere = repeats(samples), repeats(contents)
    by_chance = MORE_THAN_CHANCE * (len(ranks) - 1) * (len(duplicates) - 1)
    if anywhere - in_place >= FEWEST_TELLING + by_chance:
        return anywhere, True
    share = in_place / sum(len(rank.samples) for rank in ranks)
    in_the_epoch = share * sum(rank.planned for rank in ranks)
    if in_place >= FEWEST_TELLING and share > _MORE_THAN_PADDING and in_the_epoch > padding:
        return in_place, False
    return 0, False


def _fed_training(evidence: Evidence, loader: int) -> PassBegan | None:
    first = evidence.traces[0]
    if any(backward.feed.loader == loader for backward in first.of(BackwardRan)):
        return [began for began in first.of(PassBegan) if began.loader == loader][-1]
    return None


@derived
def surveyed(evidence: Evidence) -> Surveyed | None:
    """Only if every rank surveyed the same pass, and means to see each of its samples once."""
    ranks = tuple(evidence.of(PassSurveyed))
    if len(ranks) != len(evidence.traces) or len({rank.step for rank in ranks}) != 1:
        return None
    began = _fed_training(evidence, ranks[0].loader)
    repeating = any(rank.distinct < MOSTLY_DISTINCT * rank.planned or not rank.samples for rank in ranks)
    if not began or began.replacement or repeating:
        return None
    batch_size = ranks[0].planned // (began.length or ranks[0].planned) + 1
    shared, reordered = _shared(ranks, evidence.world * (1 if began.sharding.replicas else batch_size) - 1)
    whole = any(loader.number == began.loader for loader in training_loaders(evidence))
    return Surveyed(began, ranks, sum(len(rank.samples) for rank in ranks), shared, reordered, whole)
