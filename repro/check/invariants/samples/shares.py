"""Whether the ranks' shares of an epoch overlap, or leave samples out.

One count of the samples in common serves for the shares that the ranks read ahead from their samplers, for the batches
that were watched, and for the workers of one loader.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ....catalogue.entries.data import samples_left_out, split_differs_across_ranks, unsharded_data
from ....core.events.backward import BackwardRan
from ....core.events.data import BatchDrawn
from ....core.events.samples import Sample, ShareRead, Shuffled
from ...evidence import Evidence, derived
from ...finding import Finding, Limit, Verified
from ...rule import Found, RuleGroup, rule
from .loaders import MOSTLY_DISTINCT, Epoch, advice_for, passes, repeats, repeats_on_purpose, training_epochs

# Fewer equal contents than this may be the data's own duplicates, unless they are a tenth of all that was seen.
_FEWEST_TELLING = 8
_TELLING_SHARE = 0.1
# The data's own duplicates fall within a rank as often as between two. This many times more between is no chance.
_MORE_THAN_CHANCE = 4
# A sampler that groups samples by size may fill up each group. Shares that are shuffled apart have a quarter in common.
_MORE_THAN_PADDING = 0.05
_STEPS_A_SHUFFLE = 4  # a script that shuffles more often than this draws its batches at random, and has no epochs
_ONE_SEED = (
    "Shuffle with the same seed on every rank, as with generator=torch.Generator().manual_seed(epoch), and only then "
    "take the rank's slice. Or leave both to a DistributedSampler."
)
_BY_WORKER = (
    "Split the stream between the workers too: in __iter__, take worker = torch.utils.data.get_worker_info() and keep "
    "[worker.id::worker.num_workers] of it. If it draws at random, seed it from worker.seed."
)


@dataclass(frozen=True)
class _Overlap:
    """The samples are ``reordered`` if the shares know them by different indices, or by none."""

    shared: int
    looked_at: int
    reordered: bool

    def __str__(self) -> str:
        return f"({self.shared} of the {self.looked_at} that were looked at are repeats)"


def _overlap(shares: Sequence[Sequence[Sample]]) -> _Overlap | None:
    duplicates: set[str] = set()  # contents that one share holds twice, and that so say nothing about a sample
    for share in shares:
        duplicates.update(content for content, count in Counter(one.content for one in share).items() if count > 1)
    telling = [[sample for sample in share if sample.content and sample.content not in duplicates] for share in shares]
    by_index = repeats([sample for sample in share if sample.index] for share in telling)
    by_content = repeats([sample.content for sample in share] for share in telling)
    looked_at, by_chance = sum(map(len, shares)), _MORE_THAN_CHANCE * (len(shares) - 1) * len(duplicates)
    if by_content - by_index >= by_chance + max(2, min(_FEWEST_TELLING, _TELLING_SHARE * looked_at)):
        return _Overlap(by_content, looked_at, reordered=True)
    if by_index > max(1, _MORE_THAN_PADDING * looked_at):
        return _Overlap(by_index, looked_at, reordered=False)
    return None


def _samples(batches: Sequence[BatchDrawn]) -> list[Sample]:
    samples: list[Sample] = []
    for batch in batches:
        indices = batch.indices if len(batch.indices) == len(batch.rows) else [""] * len(batch.rows)
        samples += map(Sample, indices, batch.rows)
    return samples


@dataclass(frozen=True)
class _Shares:
    """Every rank's share of one ``epoch``. A rank trains on ``all_of_it``, or takes a slice of each batch."""

    epoch: Epoch
    ranks: Sequence[ShareRead]
    all_of_it: bool

    @property
    def dealt_by_a_sampler(self) -> bool:
        return self.epoch.began.sharding.replicas > 1 or self.epoch.began.dealt > 1


@derived
def _shares(evidence: Evidence) -> _Shares | None:
    """Only if every rank read the same pass, and means to see each of its samples once."""
    ranks = [share for trace in evidence.traces for share in trace.of(ShareRead)[:1]]
    if len(ranks) != len(evidence.traces) or len({rank.step for rank in ranks}) != 1:
        return None
    if not any(backward.feed.loader == ranks[0].loader for backward in evidence.traces[0].of(BackwardRan)):
        return None
    epochs = []
    for rank, of_rank in zip(ranks, passes(evidence)):
        epochs.append([epoch for epoch in of_rank[rank.loader] if epoch.step == rank.step + 1][-1])
    if any(rank.distinct < MOSTLY_DISTINCT * rank.planned or not rank.samples for rank in ranks):
        return None
    all_of_it = any(trained[0] is epochs[0] for trained in training_epochs(evidence))
    return None if all_of_it and repeats_on_purpose(epochs) else _Shares(epochs[0], ranks, all_of_it)


def _in_the_whole_epoch(shares: _Shares) -> Finding | None:
    overlap, began, step = _overlap([rank.samples for rank in shares.ranks]), shares.epoch.began, shares.epoch.step
    read_alike = len({rank.order for rank in shares.ranks}) == 1
    if not overlap or (read_alike and not shares.all_of_it and not overlap.reordered):
        return None
    summary = f"ranks train on the same samples within one epoch {overlap}"
    part, parts_differ = shares.ranks[0].part, len({rank.part and rank.part.members for rank in shares.ranks}) > 1
    line = (part.location if part and parts_differ else None) or began.location
    if (parts_differ or overlap.reordered) and shares.dealt_by_a_sampler:
        summary = f"the ranks split or order the dataset differently, so their shards overlap {overlap}"
        detail = "makes another split on each rank" if parts_differ else "reads a dataset that differs by rank"
        return Finding(split_differs_across_ranks.BUG, summary, detail, line, step)
    if parts_differ or overlap.reordered or not shares.all_of_it:
        detail = "has samples that each rank has shuffled in its own way before taking its share"
        return Finding(unsharded_data.BUG, summary, detail, line, step, advice=_ONE_SEED)
    detail = "does not deal each sample to one rank"
    return Finding(unsharded_data.BUG, summary, detail, line, step, advice=advice_for(began, same_order=False))


def _in_the_watched_batches(epochs: Sequence[Epoch], replicas: int) -> Finding | None:
    began, samplers = epochs[0].began, [epoch.began.sharding for epoch in epochs]
    # Without the last batch of the pass, which a sampler may fill up with samples of other ranks.
    overlap = _overlap([_samples(epoch.batches[: (epoch.began.length or len(epoch.batches)) - 1]) for epoch in epochs])
    if len({one.seed for one in samplers if one.plain and one.shuffled and one.replicas == replicas}) > 1:
        detail = "has a DistributedSampler whose seed differs between ranks, so their shards overlap"
    elif overlap and not repeats_on_purpose(epochs):
        detail = "does not deal each sample to one rank"
    else:
        return None
    summary = f"ranks train on the same samples within one epoch {overlap or ''}".strip()
    advice = advice_for(began, same_order=False)
    return Finding(unsharded_data.BUG, summary, detail, began.location, epochs[0].step, advice=advice)


def _in_the_scripts_shuffles(evidence: Evidence) -> Finding | None:
    """Ranks that have each shuffled all the data in their own way, before the first step, cannot agree on shares."""
    rows = sum(backward.feed.rows for window in evidence.steps[0] for backward in window.micro_batches)
    lines = Counter(shuffle.location for shuffle in evidence.traces[0].of(Shuffled))
    for shuffles in zip(*(trace.of(Shuffled, step=0) for trace in evidence.traces)):
        first, of_the_same_arrays = shuffles[0], len({(one.location, one.size, one.pools) for one in shuffles}) == 1
        seldom = lines[first.location] <= max(1, len(evidence.steps) / _STEPS_A_SHUFFLE)
        of_the_data = of_the_same_arrays and first.pools and first.size > rows > 0 and seldom
        if of_the_data and len({one.order for one in shuffles}) > 1:
            summary = f"the ranks shuffle the same {first.size} samples differently, so their shares overlap"
            detail = "shuffles with another seed on each rank"
            return Finding(unsharded_data.BUG, summary, detail, first.location, 1, advice=_ONE_SEED)
    return None


@rule(RuleGroup.DATA)
def shares_overlap(evidence: Evidence) -> Iterator[Found]:
    shares = _shares(evidence)
    finding = _in_the_whole_epoch(shares) if shares else None  # first, as it knows the cause best
    for epochs in training_epochs(evidence):
        finding = finding or _in_the_watched_batches(epochs, evidence.world)
    if not evidence.of(BatchDrawn):
        finding = _in_the_scripts_shuffles(evidence)
    if finding:
        yield finding
    elif shares and shares.all_of_it and len(shares.ranks) > 1:
        looked_at, planned = (sum(counts) for counts in zip(*((len(r.samples), r.planned) for r in shares.ranks)))
        yield Verified(
            f"the ranks' shards do not overlap, in {looked_at} of {planned} samples before an epoch's last batch"
        )
    elif not shares and not evidence.job.finished:
        yield Limit("whether the ranks share samples beyond the watched batches, or ones that random noise disguises")


@rule(RuleGroup.DATA)
def workers_overlap(evidence: Evidence) -> Iterator[Found]:
    """Each worker of an iterable dataset has the rank's whole stream, unless it splits that. They take turns."""
    for epoch, *_ in training_epochs(evidence):
        workers, batches = epoch.began.workers, epoch.batches
        if 1 < workers < len(batches):
            overlap = _overlap([_samples(batches[worker::workers]) for worker in range(workers)])
            if overlap or batches[0].rows == batches[1].rows != batches[workers].rows:
                summary = f"the DataLoader's {workers} workers yield the same samples {overlap or ''}".strip()
                detail = "has workers that each read the rank's whole stream"
                yield Finding(unsharded_data.BUG, summary, detail, epoch.began.location, epoch.step, advice=_BY_WORKER)
                return


@rule(RuleGroup.DATA)
def sharded_too_often(evidence: Evidence) -> Iterator[Found]:
    for epoch, *_ in training_epochs(evidence):
        began, shards = epoch.began, epoch.began.sharding.replicas * epoch.began.dealt
        if began.sharding.plain and shards > evidence.world:
            summary = f"an epoch trains on only {evidence.world / shards:.0%} of the samples"
            detail = f"has its samples split into {shards} shards, for {evidence.world} ranks"
            advice = "Leave the DistributedSampler's num_replicas at its default."
            if began.dealt > 1:
                advice = "Drop the DistributedSampler: accelerator.prepare already splits the loader."
            yield Finding(samples_left_out.BUG, summary, detail, began.location, epoch.step, advice=advice)
            return
    shares = _shares(evidence)
    if not shares or not shares.dealt_by_a_sampler or len(shares.ranks) < 2:
        return
    # Random splits of one dataset have members in common, unless they are small, which a rank's share is not.
    parts = [rank.part for rank in shares.ranks if rank.part and rank.part.share * evidence.world > 1 / 2]
    telling = len(parts) == len(shares.ranks) and all(len(part.members) >= _FEWEST_TELLING for part in parts)
    if telling and not repeats(part.members for part in parts):
        yield Finding(
            samples_left_out.BUG,
            f"an epoch trains on only {1 / evidence.world:.0%} of the samples",
            "gives each rank its own part, which the loader's sampler splits between the ranks again",
            parts[0].location,
            shares.epoch.step,
            advice="Shard once: give the loader the whole dataset, or keep this split and use no distributed sampler "
            "(in Lightning, use_distributed_sampler=False).",
        )
