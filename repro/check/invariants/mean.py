"""The mean: the optimizers get the mean of the replicas' own gradients, times at most one common factor.

A script may edit that mean on purpose, as with a clip or a mask. Where it could have, ``only_the_sum`` decides.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from ...catalogue.entries.fsdp import fsdp_unused_zero_gradient, shard_local_scale
from ...catalogue.entries.pipelines import pipeline_divides_again
from ...catalogue.entries.sync import (
    collective_drops_gradients,
    gradient_is_not_the_mean,
    gradients_not_averaged,
    rank_local_learning_rate,
)
from ...core.events.backward import GradientDropped, GradientHooked
from ...core.events.model import CommHookRegistered
from ...core.events.sharding import Sharded, StandsFor
from ...core.outcome import Comparison, Measure
from ...core.text import some
from .. import coverage
from ..causes import ddp_options, divergence, sharding, wrong_mean
from ..causes.cause import Cause
from ..causes.unused import moved_by_zeros
from ..evidence import Evidence, derived
from ..finding import Doubt, Finding, Gap, Verified
from ..measurements.agreement import agreement
from ..measurements.fits import FittedStep, factors_by_micro_batch, factors_by_shard, fits, odd_factor, replay
from ..measurements.multipliers import TOLERANCE, counted, is_an_average, mass, near, with_a_loss
from ..measurements.replay import POOL, When, evenly, factor_of_first_sync
from ..measurements.replicas import peers, replicas
from ..measurements.trials import is_sharded
from ..rule import Found, Needs, RuleGroup, rule

_OWN_SHARDS = (
    "Bring all gradients to one scale. Those of a rank's own experts or shards already add up the losses of all "
    "ranks, so divide them by the number of replicas. Sum, and do not average, those that ranks compute in parts, "
    "and do not sum those that each computes whole."
)


def _is_a_count_of_ranks(evidence: Evidence, factor: float) -> bool:
    """Or its inverse."""
    grouped = replicas(evidence)
    counts = {evidence.world, len(grouped.models), len(grouped.models[0]), len(grouped.readers[0])}
    counts.update(len(ranks) for ranks in peers(evidence)[0].values())
    return any(near(factor, count) or near(factor * count, 1) for count in counts - {0, 1})


def _scaled_apart(evidence: Evidence, step: FittedStep) -> Finding | Gap | None:
    """Parts of the gradient are the mean, but times different factors."""
    replayed, first = replay(evidence, step), step.fed[0]
    claimed = peers(evidence)[0]
    odd = odd_factor(replayed)
    if odd and _is_a_count_of_ranks(evidence, odd[1]) and not claimed.keys() >= {*replayed.columns.names}:
        names, factor, measure = odd
        summary = (
            f"some gradients are {factor:.3g} times what the rest would make them, from optimizer step {step.number}"
        )
        if evidence.of(GradientDropped) and len(replicas(evidence).models) == evidence.world:
            return Gap(f"{some(names)}: {summary}, which a hand-written backward may make up for")
        line, advice = first.began.collectives.get("all_reduce") or first.began.location, _OWN_SHARDS
        cause = Cause(
            gradients_not_averaged.BUG, "steps on them", line, advice if replicas(evidence).split else "", names
        )
        return cause.behind(measure, summary)
    factors = factors_by_shard(replayed) if is_sharded(evidence) else None
    if not factors:
        return None
    summary = f"the shards of one gradient are scaled differently from optimizer step {step.number}"
    verb = "clips shards, which one rank multiplies" if first.clips else "steps on shards that one rank has multiplied"
    advice = "" if first.began.pieces or not replicas(evidence).split else wrong_mean.CLIP_BY_THE_WHOLE_NORM
    line = first.clips[-1].location if first.clips else first.began.location
    cause = Cause(shard_local_scale.BUG, f"{verb} by {factors[0]:.3g} and another by {factors[1]:.3g}", line, advice)
    return cause.behind(replayed.against(replayed.total(When.AT_THE_STEP), evenly), summary)


def _divided_at_each_call(factors: Sequence[float]) -> bool:
    """A schedule of n micro-batches leaves the last n divided by n, and the n before them by its square."""
    for count in range(2, len(factors) // 2 + 1):
        if len(factors) % count == 0 and factors[-count] and near(factors[-count - 1] * count / factors[-count], 1):
            return True
    return False


def _scaled_between_micro_batches(evidence: Evidence, step: FittedStep) -> Cause | None:
    """A script may keep a running mean. Then each loss makes up for what is done to its gradient later."""
    factors, losses = factors_by_micro_batch(replay(evidence, step), step), with_a_loss(step.fed)
    if not factors or not losses or len(losses[0].leading_multipliers) != len(factors):
        return None
    weights = [factor * multiplier for factor, multiplier in zip(factors, losses[0].leading_multipliers)]
    if min(factors) > (1 - TOLERANCE) * max(factors) or min(weights) > (1 - TOLERANCE) * max(weights):
        return None
    detail = (
        f"steps on a sum in which the first micro-batch weighs {weights[0] / weights[-1]:.2g} times as much as the last"
    )
    if replicas(evidence).pipeline and _divided_at_each_call(factors):
        return Cause(pipeline_divides_again.BUG, detail, step.windows[0].began.location)
    advice = "Reset and scale gradients once for each step, and not between its micro-batches."
    return Cause(gradient_is_not_the_mean.BUG, detail, step.windows[0].began.location, advice)


def _script_may_have_meant_it(evidence: Evidence, step: FittedStep) -> bool:
    """Whether code of the script's had a hand in the gradient before it was synced, or did the syncing."""
    if any(evidence.of(kind) for kind in (GradientHooked, CommHookRegistered)):
        return True
    synced = set().union(*peers(evidence), [POOL])
    backwards = step.fed[0].backwards
    between = any(
        earlier.after[name].digest != held.digest
        for earlier, later in itertools.pairwise(backwards)
        for name, held in later.carried.items()
        if name in earlier.after
    )
    return (between and not replicas(evidence).pipeline) or not synced.issuperset(step.fit.measure.parameters)


def _never_the_mean(evidence: Evidence, step: FittedStep) -> Iterator[Finding | Gap | Measure]:
    replayed = replay(evidence, step)
    seen = replayed.against(replayed.unclipped, evenly, Comparison.LARGE_BATCH)
    first_sync = factor_of_first_sync(step.windows)  # a hook's factor is applied to the earlier micro-batches again
    cause = (
        sharding.fault_of_fsdp2(evidence, step.windows)
        or sharding.layers_mixed_up_by_zero(evidence, step.fed)
        or wrong_mean.early_clip(evidence, step.fed)
        or ddp_options.wrong_mean(evidence, step.windows, seen)
    )
    if not cause and first_sync and _is_a_count_of_ranks(evidence, first_sync):
        cause = wrong_mean.summing_hook(evidence, first_sync)
    cause = cause or _scaled_between_micro_batches(evidence, step)
    if found := cause.behind(seen) if cause else _scaled_apart(evidence, step):
        yield found
    elif _script_may_have_meant_it(evidence, step):
        return
    elif POOL in step.fit.measure.parameters and _pool_is_ambiguous(evidence):
        yield Gap(
            f"{POOL}: they do not add up to the mean, but may hold other layers than the backward reached. "
            "To be sure, check the script with DDP",
            Doubt.UNKNOWN_STRATEGY,
        )
    else:
        measure = step.fit.measure
        summary = (
            f"the optimizer gets another gradient than the mean of the ranks' own from optimizer step {measure.step} "
            f"(relative difference {measure.error:.2g})"
        )
        detail = "steps on it, for a reason that is not known"
        yield Cause(gradient_is_not_the_mean.BUG, detail, step.windows[0].began.location).behind(measure, summary)
    yield step.fit.measure


def _pool_is_ambiguous(evidence: Evidence) -> bool:
    """Optimizers that take turns each hold only some layers. A flat piece of a cut model holds copies among shards."""
    in_turns = len({step.fed[0].step.optimizer for step in fits(evidence).steps}) > 1
    in_turns &= not all(each.pieces for each in evidence.of(StandsFor))
    first = evidence.steps[0][0]
    flat = first.last is not None and not set(first.began.by_value).issubset(first.last.own)
    return in_turns or (flat and len(replicas(evidence).models) < evidence.world and not replicas(evidence).pipeline)


def _off_by_the_replicas(step: FittedStep, count: int) -> float | None:
    """A factor of their number that is applied to the gradient, so that the loss does not show it."""
    times = counted(step.fed)
    if times is None or any(window.dropped for window in step.fed):
        return None
    backwards = with_a_loss(step.fed)[0].micro_batches
    # If there are as many micro-batches as replicas, such a division is for the accumulation.
    divided = len(backwards) != count and any(near(each * count, 1) for b in backwards for each in b.loss.factors)
    for factor in filter(None, (step.fit.factor, step.fit.applied)):
        if near(factor * count, 1) and near(times, 1):
            return factor
        if near(factor, count) and is_an_average(step.fed) and not divided and not near(times * factor, 1):
            return factor
    return None


def _made_up_for(drop: GradientDropped, step: FittedStep) -> bool:
    """Each rank holds its share of one global gradient, so the sum over ranks is right, and the mean too small."""
    world, backwards = len(step.fed), step.fed[0].micro_batches
    for backward in backwards:
        for constant in backward.loss.constants:
            if near(constant, world) or (near(constant * len(backwards), world) and constant != 1):
                return True
    # A loss that is all-reduced and not divided keeps its own gradient whole.
    return drop.scaled or (drop.scalar and mass(step.fed) > 1 - TOLERANCE) or near(step.fit.factor or 0, world)


def _wrong_factor(evidence: Evidence) -> Finding | None:
    steps, count = fits(evidence).steps, len(replicas(evidence).models)
    for step in () if replicas(evidence).split else steps:  # between the shards of a layer, no gradient need flow
        for drop in (drop for window in step.fed for drop in window.dropped if not _made_up_for(drop, step)):
            summary = f"gradients differ from one process on the same samples from optimizer step {step.number}"
            detail = f"feeds the result of {drop.collective} to the loss, and no gradient flows back between ranks"
            names = step.windows[0].stepped
            return Finding(collective_drops_gradients.BUG, summary, detail, drop.location, step.number, names)
    factor = _off_by_the_replicas(steps[0], count) if steps and count > 1 else None
    if not factor or not all(_off_by_the_replicas(step, count) for step in steps):
        return None
    summary = f"gradients are {factor:.3g} times those of one process from optimizer step {steps[0].number}"
    finding = wrong_mean.not_averaged(evidence, steps[0], factor).behind(steps[0].fit.measure, summary)
    return dataclasses.replace(finding, parameters=steps[0].windows[0].stepped)


@derived
def verdict_on_the_mean(evidence: Evidence) -> tuple[Finding | Gap | Measure, ...]:
    """Empty if no fault shows without an experiment."""
    for step in fits(evidence).steps:
        if not step.fit.when:
            if found := tuple(_never_the_mean(evidence, step)):
                return found
            break
        # Clipping each rank's gradient scales it, so it can pass for a script that weighs its ranks.
        if step.fit.weighs_ranks and (cause := wrong_mean.early_clip(evidence, step.fed)):
            replayed = replay(evidence, step)
            return (cause.behind(replayed.against(replayed.total(When.AT_THE_STEP), evenly, Comparison.LARGE_BATCH)),)
        if step.fit.edited and (apart := _scaled_apart(evidence, step)):
            return (apart,)
    return tuple(filter(None, [_wrong_factor(evidence)]))


@rule(RuleGroup.MEAN, Needs.STEPS_OF_EVERY_RANK)
def optimizers_get_the_mean(evidence: Evidence) -> Iterator[Found]:
    fitted, found = fits(evidence), verdict_on_the_mean(evidence)
    measures = [step.fit.measure for step in fitted.steps if step.fit.when and step.fit.applied != 0]
    if not agreement(evidence).reduced_in_the_step:
        yield from measures
    yield from found
    if fitted.unseen:
        text = f"one process: the gradients of {some(fitted.unseen)} do not come from backward()"
        yield Gap(text, Doubt.GRADIENTS_SET_BY_HAND)
    elif not fitted.steps and not agreement(evidence).divergence and not coverage.why_steps_prove_nothing(evidence):
        text = "the mean of the ranks' gradients: no watched step was complete, with finite ones. Raise --steps"
        yield Gap(text, Doubt.NOTHING_COMPARED)
    elif measures and not fitted.misfit and not agreement(evidence).reduced_in_the_step:
        yield Verified.by("the synced gradient is made up of the ranks' own, at every step", measures)


@rule(RuleGroup.MEAN, Needs.STEPS_OF_EVERY_RANK)
def shards_step_alike(evidence: Evidence) -> Iterator[Found]:
    """No rank has a copy of another's shard, so the weights cannot show these."""
    zeros = any(shard.zeros_for_unused for shard in evidence.of(Sharded))
    one_model = is_sharded(evidence) and not replicas(evidence).split
    for windows in evidence.steps if is_sharded(evidence) else ():
        first, rates = windows[0], {window.step.learning_rates for window in windows}
        if zeros and (names := moved_by_zeros(windows)):
            summary = f"optimizer step {first.number} moves parameters that no rank has used"
            detail = "steps on the zeros that set_reduce_scatter_unused_params(True) gives them"
            yield Finding(fsdp_unused_zero_gradient.BUG, summary, detail, first.began.location, first.number, names)
            return
        if early := sharding.stepped_before_the_sync(evidence, windows):
            summary = f"optimizer step {first.number} leaves out gradients that FSDP has not synced"
            yield early.behind(Measure(Comparison.REPLAY, first.number, 1.0, 0.0), summary)
            return
        if len(rates) > 1 and len(set(map(len, rates))) == 1:
            summary = f"shards are updated at different learning rates from optimizer step {first.number}"
            cause = divergence.different_rates(evidence, windows)
            # The stages of a pipeline are different layers, and may have rates of their own.
            yield Finding(
                rank_local_learning_rate.BUG, summary, cause.detail, cause.location, first.number, warning=not one_model
            )
            return
