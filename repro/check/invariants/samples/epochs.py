"""What becomes of the loader at the end of an epoch, which may lie far beyond the watched steps."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

from ....catalogue.entries import evaluation_padded, ranks_skip_different_batches, sampler_epoch_not_set, uneven_inputs
from ....core.events.backward import BackwardRan
from ....core.events.data import BatchDrawn, LoaderBuilt, LoaderExhausted, OutOfInputs, PassBegan
from ....core.events.samples import LookedAhead, NextEpoch
from ....core.trace import Trace
from ....launch.supervisor import Stop
from ...evidence import Evidence
from ...finding import Finding, Verified
from ...rule import Found, Topic, rule
from .loaders import Epoch, TrainingLoader, training_loaders

_TELLING_ROWS = 8  # two shuffles begin with as many equal samples only if they are the same
_NOT_TOLD = "has a sampler that shuffles by its epoch, and set_epoch does not tell it a new one"
_CACHED = "is read through itertools.cycle, which stores the first epoch's batches and replays them"
_WITHOUT_CYCLE = (
    "Replace itertools.cycle by a generator: for epoch in itertools.count(): sampler.set_epoch(epoch); "
    "yield from loader."
)


def _repetition(began: PassBegan, summary: str, step: int | None, warning: bool = False) -> Finding:
    detail, advice = (_CACHED, _WITHOUT_CYCLE) if began.cached else (_NOT_TOLD, "")
    return Finding(sampler_epoch_not_set.BUG, summary, detail, began.location, step, advice=advice, warning=warning)


def _same_shuffle(earlier: Epoch, later: Epoch) -> bool:
    before, now = earlier.began.sharding, later.began.sharding
    one_loader = earlier.began.loader == later.began.loader
    if one_loader and now.plain:
        return now.shuffled and (before.epoch, before.seed) == (now.epoch, now.seed)
    # A loader that was built anew may have other data, so there the contents must be equal too.
    ours, theirs = (epoch.indices if one_loader else epoch.rows for epoch in (earlier, later))
    enough = len(theirs) >= min(_TELLING_ROWS, len(ours))
    in_order = list(earlier.indices) == sorted(earlier.indices, key=lambda index: (len(index), index))
    return later.began.by_epoch and enough and not in_order and ours[: len(theirs)] == theirs


def _ran_through(epoch: Epoch, loader: TrainingLoader) -> bool:
    length = epoch.began.length or 0
    return length > 1 and len(epoch.rows) > (length - 1) * loader.batch_size


@rule(Topic.DATA)
def epoch_not_set(evidence: Evidence) -> Iterator[Found]:
    passes = []
    for loader in training_loaders(evidence):
        passes += [(epoch, loader) for epoch in loader.epochs[0]]
    for (earlier, loader), (later, _) in itertools.pairwise(passes):
        follows = _ran_through(earlier, loader) and earlier.step < later.step <= len(evidence.steps) and later.rows
        if follows and _same_shuffle(earlier, later):
            summary = f"each epoch repeats the batches of the first, from optimizer step {later.step}"
            yield _repetition(later.began, summary, later.step)
            return


@rule(Topic.DATA)
def epoch_cached(evidence: Evidence) -> Iterator[Found]:
    for loader in training_loaders(evidence):
        began, step = loader.epochs[0][-1].began, _step_of_last_draw(evidence.traces[0], loader.number) + 1
        if began.cached and began.by_epoch and _ran_through(loader.epochs[0][-1], loader):
            fed = [window.last for window in evidence.on_rank(0)[step:]]
            if len(fed) > 1 and all(last and last.feed.loader in (loader.number, None) for last in fed):
                yield _repetition(began, f"each epoch repeats the first, from optimizer step {step + 1}", step + 1)


def _step_of_last_draw(trace: Trace, loader: int) -> int:
    return max(m.step for m in trace.moments if isinstance(m.event, BatchDrawn) and m.event.loader == loader)


@rule(Topic.DATA)
def next_epoch_repeats(evidence: Evidence) -> Iterator[Found]:
    looks = evidence.of(LookedAhead)
    if not looks:
        return
    began = [began for began in evidence.of(PassBegan) if began.loader == looks[0].loader][-1]
    outcomes = {look.outcome for look in looks}
    if NextEpoch.REPEATS in outcomes:
        yield _repetition(began, f"the next epoch repeats the batches of this one, which has {began.length}", None)
    elif NextEpoch.DIFFERS in outcomes:
        yield Verified("the next epoch is shuffled anew")
    elif NextEpoch.NEVER_COMES not in outcomes:
        summary = "if there is a next epoch, it may repeat this one: the script could not be followed that far"
        yield _repetition(began, summary, None, warning=True)


def _places_in_the_pass(trace: Trace, loader: int) -> list[tuple[int, int]]:
    """For each backward on a whole batch: the pass, and how many batches had been drawn in it."""
    drawn: Counter[int] = Counter()
    places, latest = [], None
    for moment in trace.moments:
        event = moment.event
        if isinstance(event, BatchDrawn) and event.loader == loader:
            if event.prefetched:
                return []
            drawn[event.epoch] += 1
            latest = event
        elif isinstance(event, BackwardRan) and latest:
            if event.feed.rows not in (0, len(latest.rows)):  # packed from several batches
                return []
            places.append((latest.epoch, drawn[latest.epoch]))
    return places


def _drift(evidence: Evidence, loader: int) -> int:
    """By how many batches the ranks are apart at most, within one pass."""
    drift = 0
    for places in zip(*(_places_in_the_pass(trace, loader) for trace in evidence.traces)):
        epochs, positions = zip(*places)
        if len(set(epochs)) == 1:
            drift = max(drift, max(positions) - min(positions))
    return drift


@rule(Topic.DATA, superseded_by=(uneven_inputs.BUG,))
def ranks_drift_apart(evidence: Evidence) -> Iterator[Found]:
    """A loop that starts the loader again by itself never runs out, so there it is only a warning."""
    if evidence.job.stop is not Stop.ENOUGH or evidence.of(OutOfInputs):
        return
    for loader in training_loaders(evidence):
        began = loader.epochs[0][-1].began
        if not began.length or began.joined:
            continue
        lengths = sorted({epochs[-1].began.length or 0 for epochs in loader.epochs})
        drift = _drift(evidence, loader.number)
        if len(lengths) == 1 and drift:
            summary = f"the ranks skip different batches, and are up to {drift} apart in their epoch of {began.length}"
            detail = "has batches that one rank passes over while the others train"
            bug = ranks_skip_different_batches.BUG
            yield Finding(bug, summary, detail, began.location, warning=not began.looped)
        elif len(lengths) > 1 and began.looped:
            summary = f"one rank's epoch has {lengths[0]} batches and another's {lengths[-1]}, so they will part there"
            detail = "has another length on each rank"
            yield Finding(uneven_inputs.BUG, summary, detail, began.location, warning=True)


def _evaluation_loaders(trace: Trace) -> Iterator[PassBegan | LoaderBuilt]:
    """Those that were read to the end without a backward, and those not read yet that do not shuffle."""
    began_at: dict[str | None, PassBegan] = {}
    trained = {backward.feed.loader for backward in trace.of(BackwardRan)}
    running = None
    for moment in trace.moments:
        event = moment.event
        if isinstance(event, PassBegan):
            running = began_at[event.location] = event
            if not event.sharding.shuffled and event.loader not in trained:
                yield event
        elif isinstance(event, BackwardRan):
            running = None
        elif isinstance(event, LoaderExhausted) and running and running.loader not in trained:
            yield running
    for built in trace.of(LoaderBuilt):
        if not built.sharding.shuffled and not any(built.sharding == began.sharding for began in began_at.values()):
            yield built


@rule(Topic.DATA)
def evaluation_counts_padding(evidence: Evidence) -> Iterator[Found]:
    for loader in _evaluation_loaders(evidence.traces[0]):
        padding = loader.sharding.padding
        if padding > 0:
            summary = f"an evaluation counts {padding} sample{'s' * (padding > 1)} twice"
            detail = f"has a DistributedSampler that pads its samples to a multiple of {loader.sharding.replicas}"
            yield Finding(evaluation_padded.BUG, summary, detail, loader.location, warning=True)
            return
