"""Whether the ranks' shares of a whole epoch overlap, where the watched batches are too few to show it."""

from __future__ import annotations

from collections.abc import Iterator

from ....catalogue.entries import samples_left_out, split_differs_across_ranks, unsharded_data
from ....core.events.data import BatchDrawn
from ....core.events.samples import Shuffled
from ...evidence import Evidence
from ...finding import Finding, Limit, Verified
from ...rule import Found, Topic, rule
from .loaders import advice_for, repeats, training_loaders
from .surveys import FEWEST_TELLING, Surveyed, surveyed

_ONE_SEED = (
    "Shuffle with the same seed on every rank, as with generator=torch.Generator().manual_seed(epoch), and only then "
    "take the rank's slice. Or leave both to a DistributedSampler."
)
_STEPS_A_SHUFFLE = 4  # a script that shuffles more often than this draws its batches at random, and has no epochs


def _overlap(seen: Surveyed) -> Finding:
    step, part, line = seen.ranks[0].step + 1, seen.ranks[0].part, seen.began.location
    extent = f"({seen.shared} of the {seen.looked_at} that were looked at are repeats)"
    summary = f"ranks train on the same samples within one epoch {extent}"
    made_apart = seen.parts_differ or seen.reordered
    if part and seen.parts_differ:
        line = part.location or line
    if made_apart and seen.has_a_sharding_sampler:
        summary = f"the ranks split or order the dataset differently, so their shards overlap {extent}"
        detail = "makes another split on each rank" if seen.parts_differ else "reads a dataset that differs by rank"
        return Finding(split_differs_across_ranks.BUG, summary, detail, line, step)
    if made_apart or not seen.whole:
        detail = "has samples that each rank has shuffled in its own way before taking its share"
        return Finding(unsharded_data.BUG, summary, detail, line, step, advice=_ONE_SEED)
    detail = "does not deal each sample to one rank"
    return Finding(unsharded_data.BUG, summary, detail, line, step, advice=advice_for(seen.began, same_order=False))


def _read_alike_and_sliced(seen: Surveyed) -> bool:
    return not seen.whole and not seen.reordered and len({rank.order for rank in seen.ranks}) == 1


@rule(Topic.DATA)
def epochs_overlap(evidence: Evidence) -> Iterator[Found]:
    seen = surveyed(evidence)
    if seen and seen.shared and not _read_alike_and_sliced(seen):
        yield _overlap(seen)


@rule(Topic.DATA, superseded_by=(unsharded_data.BUG, split_differs_across_ranks.BUG))
def extent_of_the_survey(evidence: Evidence) -> Iterator[Found]:
    seen = surveyed(evidence)
    if seen and seen.whole and not seen.shared and len(seen.ranks) > 1:
        planned = sum(rank.planned for rank in seen.ranks)
        yield Verified(f"the ranks' shards do not overlap, in {seen.looked_at} of an epoch's {planned} samples")
    elif not seen and not evidence.job.finished:
        yield Limit("whether the ranks share samples beyond the watched batches")


@rule(Topic.DATA)
def sharded_twice(evidence: Evidence) -> Iterator[Found]:
    seen = surveyed(evidence)
    if not seen or not seen.has_a_sharding_sampler or len(seen.ranks) < 2:
        return
    parts = [rank.part for rank in seen.ranks if rank.part and len(rank.part.members) >= FEWEST_TELLING]
    # Random splits of one dataset have members in common, unless they are small, which a rank's share is not.
    shares = len(parts) == len(seen.ranks) and all(part.share * evidence.world > 1 / 2 for part in parts)
    if shares and not repeats([set(part.members) for part in parts]):
        yield Finding(
            samples_left_out.BUG,
            f"an epoch trains on only {1 / evidence.world:.0%} of the samples",
            "gives each rank its own part, which the loader's sampler splits between the ranks again",
            parts[0].location,
            seen.ranks[0].step + 1,
            advice="Shard once: give the loader the whole dataset, or keep this split and use no distributed sampler "
            "(in Lightning, use_distributed_sampler=False).",
        )


def _shuffles_of_the_data(evidence: Evidence) -> list[tuple[Shuffled, ...]]:
    """Those before the first step that every rank makes of the same arrays, which hold more than one step's samples."""
    rows = sum(backward.feed.rows for window in evidence.steps[0] for backward in window.micro_batches)
    lines = [shuffle.location for shuffle in evidence.traces[0].of(Shuffled)]
    found = []
    for alike in zip(*(trace.of(Shuffled, step=0) for trace in evidence.traces)):
        same_pool = len({(shuffle.location, shuffle.size, shuffle.pools) for shuffle in alike}) == 1
        seldom = lines.count(alike[0].location) <= max(1, len(evidence.steps) / _STEPS_A_SHUFFLE)
        if same_pool and alike[0].pools and alike[0].size > rows > 0 and seldom:
            found.append(alike)
    return found


@rule(Topic.DATA)
def shuffled_apart(evidence: Evidence) -> Iterator[Found]:
    """For a script without a DataLoader. Ranks that have each shuffled all the data cannot have agreed on shares."""
    if training_loaders(evidence) or evidence.of(BatchDrawn):
        return
    for alike in _shuffles_of_the_data(evidence):
        if len({shuffle.order for shuffle in alike}) > 1:
            summary = f"the ranks shuffle the same {alike[0].size} samples differently, so their shares overlap"
            detail = "shuffles with another seed on each rank"
            yield Finding(unsharded_data.BUG, summary, detail, alike[0].location, 1, advice=_ONE_SEED)
