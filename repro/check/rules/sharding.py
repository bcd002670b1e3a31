"""What can go wrong only under FSDP2. Its shards are added up for the other rules, which judge the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy

from ...catalogue.entries import (
    fsdp2_rank_branch,
    fsdp_unused_zero_gradient,
    hsdp_skipped_unit,
    last_backward_unsynced,
    rank_local_learning_rate,
    rank_local_update,
    shard_local_scale,
)
from ...core.events.sharding import Sharded, SteppedEarly
from ...core.events.updates import SchedulerStepped
from ...core.text import some
from ...core.trace import Stored
from ..causes.unused import moved_by_zeros
from ..derived.fits import fits
from ..evidence import Evidence
from ..finding import Doubt, Finding, Gap
from ..rule import Found, Needs, Topic, rule
from ..wholes import Whole, copies_of
from ..windows import Window, Windows

# Of a shard's gradient, and of the factor on it: well above the rounding of one multiplication, in 32 and in 16 bits.
_ROUNDING = 1e-4
_COARSE_ROUNDING = 1e-2
# What the copies of HSDP, which then differ too, would be put down to.
_SAME_FAULT = (rank_local_update.BUG,)


@rule(Topic.STRATEGY)
def stepped_before_the_sync(evidence: Evidence) -> Iterator[Found]:
    for trace in evidence.traces:
        for moment in trace.moments:
            early = moment.event
            if not isinstance(early, SteppedEarly) or moment.step >= len(evidence.steps):
                continue
            window = evidence.steps[moment.step][0]
            summary = f"optimizer step {window.number} leaves out gradients that FSDP has not synced"
            skipped = early.reduced and window.last is not None and set(window.last.own).isdisjoint(early.parameters)
            if skipped:
                bug, detail, advice = hsdp_skipped_unit.BUG, "ends a step without running every unit", ""
            else:
                setter = "set_requires_all_reduce" if early.reduced else "set_requires_gradient_sync"
                bug, detail = last_backward_unsynced.BUG, f"runs the step's last micro-batch under {setter}(False)"
                advice = f"Call {setter}(True) before the backward that precedes each optimizer step."
            line = window.last.location if window.last else window.began.location
            yield Finding(bug, summary, detail, line, window.number, early.parameters, advice=advice)
            return


def _on_some_shards_only(window: Window) -> tuple[str, ...]:
    gradients = window.step.gradients
    if not isinstance(gradients, Whole):
        return ()
    return tuple(name for name in gradients if any(gradients.shards(name)) and not all(gradients.shards(name)))


def _used_by_some_ranks(windows: Windows, sharded: Mapping[str, object]) -> tuple[str, ...]:
    names: set[str] = set()
    for backwards in zip(*(window.backwards for window in windows)):
        reached = [set(backward.own) for backward in backwards]
        names |= set.union(*reached) - set.intersection(*reached)
    return tuple(name for name in sharded if name in names)


@rule(Topic.STRATEGY, Needs.STEPS_OF_EVERY_RANK)
def layers_mixed_up(evidence: Evidence) -> Iterator[Found]:
    sharded = copies_of(evidence.traces[0])
    if not sharded or any(shard.zeros_for_unused for shard in evidence.of(Sharded)):
        return
    misfit = fits(evidence).misfit
    for windows in evidence.steps:
        first, names = windows[0], _used_by_some_ranks(windows, sharded)
        replicas_differ = len({window.stepped for window in windows}) > 1 if names else False
        if names and (_on_some_shards_only(first) or replicas_differ or (misfit and misfit.windows is windows)):
            summary = f"gradients of different layers are averaged together from optimizer step {first.number}"
            detail = "reaches different layers on different ranks"
            line = first.last.location if first.last else None
            yield Finding(fsdp2_rank_branch.BUG, summary, detail, line, first.number, names, covers=_SAME_FAULT)
            return


@rule(Topic.STRATEGY, Needs.STEPS_OF_EVERY_RANK)
def unused_layers_move(evidence: Evidence) -> Iterator[Found]:
    if not any(shard.zeros_for_unused for shard in evidence.of(Sharded)):
        return
    for windows in evidence.steps:
        first, names = windows[0], moved_by_zeros(windows)
        if names:
            summary = f"optimizer step {first.number} moves parameters that no rank has used"
            detail = "steps on the zeros that set_reduce_scatter_unused_params(True) gives them"
            yield Finding(fsdp_unused_zero_gradient.BUG, summary, detail, first.began.location, first.number, names)
            return


def _own_shard(tensors: Mapping[str, Stored | None], name: str) -> Stored | None:
    return tensors.own.get(name) if isinstance(tensors, Whole) else None


def _factor(window: Window, names: Sequence[str], rounding: float) -> float | None:
    """The number by which the rank has multiplied these shards since the sync, if that is all that it did."""
    synced, applied = [], []
    for name in names:
        before, after = (
            _own_shard(window.last.after if window.last else {}, name),
            _own_shard(window.step.gradients, name),
        )
        if before and after:
            synced.append(before.load().astype(float))
            applied.append(after.load().astype(float))
    if not synced or sum(map(numpy.count_nonzero, synced)) < 2:  # any change of a single number is a scaling
        return None
    old, new = numpy.concatenate(synced), numpy.concatenate(applied)
    factor = float(old @ new / (old @ old))
    return factor if numpy.linalg.norm(new - factor * old) <= rounding * numpy.linalg.norm(new) else None


def _unequal_factors(windows: Windows, names: Sequence[str]) -> tuple[float, float] | None:
    """The least and the greatest, if they differ."""
    rounding = _COARSE_ROUNDING if windows[0].began.coarse else _ROUNDING
    factors = [factor for window in windows if (factor := _factor(window, names, rounding)) is not None]
    if factors and max(factors) - min(factors) > rounding * max(map(abs, factors)):
        return min(factors), max(factors)
    return None


@rule(Topic.STRATEGY)
def shards_scaled_apart(evidence: Evidence) -> Iterator[Found]:
    sharded = copies_of(evidence.traces[0])
    doubtful: list[str] = []
    for windows in evidence.steps if sharded else ():
        first = windows[0]
        names = [] if first.step.skipped else [name for name in first.step.gradients if name in sharded]
        apart = {name: factors for name in names if (factors := _unequal_factors(windows, [name]))}
        if not apart:
            continue
        # Clipping row by row is sound, and looks the same in the odd tensor that has one row on each rank.
        if len(apart) > len(names) / 2 or _unequal_factors(windows, names):
            least, greatest = next(iter(apart.values()))
            summary = f"the shards of one gradient are scaled differently from optimizer step {first.number}"
            detail = f"steps on shards that one rank has multiplied by {least:.3g} and another by {greatest:.3g}"
            line = first.clips[-1].location if first.clips else first.began.location
            yield Finding(shard_local_scale.BUG, summary, detail, line, first.number, tuple(apart), covers=_SAME_FAULT)
            return
        doubtful = doubtful or list(apart)
    if doubtful:
        yield Gap(f"one process: the ranks scale their shards of {some(doubtful)} differently", Doubt.GRADIENTS_CHANGED)


@rule(Topic.SCHEDULE)
def shards_at_different_rates(evidence: Evidence) -> Iterator[Found]:
    """No rank has a copy of another's shard, so the weights cannot show it."""
    for windows in evidence.steps if evidence.of(Sharded) else ():
        first, rates = windows[0], [window.step.learning_rates for window in windows]
        if len(set(rates)) > 1 and len(set(map(len, rates))) == 1:
            calls = evidence.of(SchedulerStepped, before=first.number)
            differing = next(group for group in zip(*rates) if len(set(group)) > 1)
            shown = " and ".join(dict.fromkeys(f"{rate:.3g}" for rate in differing))
            summary = f"shards are updated at different learning rates from optimizer step {first.number}"
            detail = f"leaves the ranks with different learning rates ({shown})"
            line = calls[-1].location if calls else first.began.built
            yield Finding(rank_local_learning_rate.BUG, summary, detail, line, first.number)
            return
