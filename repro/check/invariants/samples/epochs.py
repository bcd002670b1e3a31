"""What becomes of the loader at the end of an epoch, which may lie far beyond the watched steps.

The next epoch should be shuffled anew, the ranks should get there together, and an evaluation should count each sample
once.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from ....catalogue.entries.collectives import uneven_inputs
from ....catalogue.entries.data import evaluation_padded, ranks_skip_different_batches, sampler_epoch_not_set
from ....core.events.backward import BackwardRan
from ....core.events.data import BatchDrawn, LoaderBuilt, LoaderExhausted, OutOfInputs, PassBegan
from ....core.events.samples import EpochCompared, NextEpoch
from ....core.trace import Trace
from ....launch.supervisor import Stop
from ...evidence import Evidence
from ...finding import Finding, Limit, Verified
from ...rule import Found, RuleGroup, rule
from .loaders import passes, training_epochs

# For each way in which an epoch repeats: what the loader does, and the advice if it is not the catalogue's.
_REPETITIONS = {
    NextEpoch.REPEATS: ("has a sampler that shuffles by its epoch, and set_epoch does not tell it a new one", ""),
    NextEpoch.REPLAYS: (
        "is read once, and training goes on with the batches that were kept, as by itertools.cycle",
        "Replace itertools.cycle, or whatever keeps them, by a generator: for epoch in itertools.count(): "
        "sampler.set_epoch(epoch); yield from loader.",
    ),
    NextEpoch.REPEATS_THOUGH_TOLD: (
        "has a sampler that gives the same order although set_epoch has told it a new epoch",
        "If the sampler is meant to shuffle, seed its shuffle with the epoch.",
    ),
}


@rule(RuleGroup.DATA)
def epoch_repeats(evidence: Evidence) -> Iterator[Found]:
    moments = [moment for trace in evidence.traces for moment in trace.moments]
    compared = [(moment.step, moment.event) for moment in moments if isinstance(moment.event, EpochCompared)]
    outcomes = {seen.outcome for _, seen in compared}
    if outcomes & {NextEpoch.ENDS_EARLIER, NextEpoch.ENDS_WITH_THE_PASS}:
        return
    for step, seen in compared:
        if seen.outcome in _REPETITIONS:
            summary = f"the next epoch repeats the batches of this one, which has {seen.began.length}"
            if seen.watched:
                summary = f"each epoch repeats the batches of the one before, as seen at optimizer step {step}"
            first = step if seen.watched else None
            (detail, advice), line = _REPETITIONS[seen.outcome], seen.began.location
            warning = seen.outcome is NextEpoch.REPEATS_THOUGH_TOLD  # it may sort its samples on purpose
            yield Finding(sampler_epoch_not_set.BUG, summary, detail, line, first, advice=advice, warning=warning)
            return
    if NextEpoch.DIFFERS in outcomes:
        yield Verified("the next epoch is shuffled anew")
    elif outcomes:
        yield Limit("whether the next epoch is shuffled anew: the script could not be followed that far")


def _positions(trace: Trace) -> dict[int, list[tuple[int, int]]]:
    """By loader, for each backward on one of its batches: the pass, and how many batches had been drawn in it."""
    drawn: Counter[tuple[int, int]] = Counter()
    latest: dict[int | None, BatchDrawn] = {}
    positions, unclear = defaultdict(list), set()
    for moment in trace.moments:
        event = moment.event
        if isinstance(event, BatchDrawn):
            drawn[event.loader, event.epoch] += 1
            latest[event.loader] = event
        elif isinstance(event, BackwardRan) and (batch := latest.get(event.feed.loader)):
            positions[batch.loader].append((batch.epoch, drawn[batch.loader, batch.epoch]))
            if batch.prefetched or event.feed.rows not in (0, len(batch.rows)):  # packed from several batches
                unclear.add(batch.loader)
    return {loader: found for loader, found in positions.items() if loader not in unclear}


def _drift(by_rank: list[list[tuple[int, int]]]) -> int:
    """By how many batches the ranks are apart at most, within one pass."""
    drift = 0
    for of_backward in zip(*by_rank):
        epochs, positions = zip(*of_backward)
        if len(set(epochs)) == 1:
            drift = max(drift, max(positions) - min(positions))
    return drift


@rule(RuleGroup.DATA, superseded_by=(uneven_inputs.BUG,))
def ranks_drift_apart(evidence: Evidence) -> Iterator[Found]:
    """A loop that starts its loader again never runs out, so this is a warning unless it was seen to end there."""
    if (evidence.job.stop is not Stop.ENOUGH and not evidence.job.finished) or evidence.of(OutOfInputs):
        return
    runs_out = any(seen.outcome is NextEpoch.ENDS_WITH_THE_PASS for seen in evidence.of(EpochCompared))
    positions = list(map(_positions, evidence.traces))
    for loader, epochs in {epochs[0].began.loader: epochs for epochs in training_epochs(evidence)}.items():
        began, lengths = epochs[0].began, sorted({epoch.began.length or 0 for epoch in epochs})
        if not began.length or began.joined:
            continue
        drift = _drift([of_rank.get(loader, []) for of_rank in positions])
        if len(lengths) == 1 and drift:
            summary = f"the ranks skip different batches, and are up to {drift} apart in their epoch of {began.length}"
            detail = "has batches that one rank passes over while the others train"
            yield Finding(ranks_skip_different_batches.BUG, summary, detail, began.location, warning=not runs_out)
        elif len(lengths) > 1 and not evidence.job.finished and all(len(one[loader]) == 1 for one in passes(evidence)):
            summary = f"one rank's epoch has {lengths[0]} batches and another's {lengths[-1]}"
            detail = "has another length on each rank, so a loop that ends with it leaves a rank waiting"
            yield Finding(uneven_inputs.BUG, summary, detail, began.location, warning=True)


def _evaluation_loaders(trace: Trace) -> Iterator[PassBegan | LoaderBuilt]:
    """Those that were read to the end without a backward, and those not read yet that do not shuffle."""
    read = set()
    trained = {backward.feed.loader for backward in trace.of(BackwardRan)}
    running = None
    for moment in trace.moments:
        event = moment.event
        if isinstance(event, PassBegan):
            running = event
            read.add(event.sharding)
            if not event.sharding.shuffled and event.loader not in trained:
                yield event
        elif isinstance(event, BackwardRan):
            running = None
        elif isinstance(event, LoaderExhausted) and running and running.loader not in trained:
            yield running
    for built in trace.of(LoaderBuilt):
        if not built.sharding.shuffled and built.sharding not in read:
            yield built


@rule(RuleGroup.DATA)
def evaluation_counts_padding(evidence: Evidence) -> Iterator[Found]:
    for loader in _evaluation_loaders(evidence.traces[0]):
        padding = loader.sharding.padding
        if padding > 0:
            summary = f"an evaluation counts {padding} sample{'s' * (padding > 1)} twice"
            detail = f"has a DistributedSampler that pads its samples to a multiple of {loader.sharding.replicas}"
            yield Finding(evaluation_padded.BUG, summary, detail, loader.location, warning=True)
            return
