"""Only the sum counts: moving gradient from one replica to another leaves the update as it was.

This is asked where the script edits gradients or its optimizer reduces them, so that the mean cannot be read off. What
it then makes of the sum must also be what one process makes of it. Both take a further launch, on made-up gradients.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...catalogue.entries.fsdp import shard_local_update
from ...catalogue.entries.sync import gradients_not_averaged, update_depends_on_ranks
from ...core.events.experiments import MadeUp
from ...core.events.updates import OwnOptimizer
from ...core.outcome import Comparison, Measure
from ..causes import divergence, wrong_mean
from ..causes.cause import Cause
from ..evidence import Evidence
from ..finding import Doubt, Finding, Gap, Limit, Verified
from ..measurements import trials
from ..measurements.agreement import agreement
from ..measurements.fits import FittedStep, fits
from ..measurements.multipliers import counted, is_an_average, near
from ..measurements.replicas import peers, replicas
from ..measurements.trials import Taken, change, of_kind, size
from ..rule import Found, Needs, RuleGroup, rule
from .mean import verdict_on_the_mean

# Optimizers such as Muon compute in 16 bits whatever the weights have. A rule that sees only a shard is off by 0.3.
_UPDATE_BOUND = 0.1
_CLEAR_OF_NOISE = 10  # times the difference between two steps on the same gradients


def is_in_question(evidence: Evidence) -> bool:
    """Whether the ranks should be launched again, on made-up gradients."""
    if agreement(evidence).divergence or verdict_on_the_mean(evidence) or not fits(evidence).steps:
        return False
    return bool(trials.edited_step(evidence) or trials.own_update(evidence))


def _shift(evidence: Evidence) -> tuple[float, float] | None:
    """What the shift changed, and the noise. ``None`` if some optimizer did not take the steps."""
    reduces, worst = bool(agreement(evidence).reduced_in_the_step), None
    for steps in trials.steps_by_optimizer(evidence.job.trial):
        plain = [step.updates() if reduces else step.gradients() for step in of_kind(steps, MadeUp.PLAIN)]
        shifted = [step.updates() if reduces else step.gradients() for step in of_kind(steps, MadeUp.SHIFTED)]
        if not plain or not shifted or not size(plain[0]):
            continue
        noise = change(plain[1], plain[0]) if len(plain) > 1 else math.inf
        worst = max(worst or (0.0, 0.0), (change(shifted[0], plain[0]), noise))
    return worst


@rule(RuleGroup.SUM, Needs.STEPS_OF_EVERY_RANK)
def only_the_sum_counts(evidence: Evidence) -> Iterator[Found]:
    reduced, misfit = agreement(evidence).reduced_in_the_step, fits(evidence).misfit
    if not is_in_question(evidence) or not (reduced or misfit) or len(replicas(evidence).models) < 2:
        return
    step, found = misfit or fits(evidence).steps[0], _shift(evidence) if trials.can_shift(evidence) else None
    bound = _UPDATE_BOUND if reduced else trials.bound(evidence)
    if found and found[0] <= bound:
        yield Verified("moving gradient from one replica to another leaves the step as it was", found[0], bound)
    elif found and found[0] > _CLEAR_OF_NOISE * found[1]:
        summary = (
            "the step depends on which rank has which part of the gradient, and not on their sum alone "
            f"(relative difference {found[0]:.2g})"
        )
        cause = wrong_mean.before_the_sum(evidence, step.windows)
        if reduced and reduced[0] in peers(evidence)[0]:  # DDP should have synced them
            cause = divergence.why_gradients(evidence, step.windows, reduced[0])
        names = reduced or step.fit.measure.parameters
        yield cause.behind(Measure(Comparison.UPDATE, step.number, found[0], bound, names), summary)
    else:
        who = "the optimizer reduces the gradients itself" if reduced else "the script changes gradients as it syncs"
        why = "two steps on the same gradients differ" if found else "it could not be run on made-up gradients"
        yield Gap(f"one process: {who}, and {why}", Doubt.GRADIENTS_CHANGED)


def _may_be_meant(evidence: Evidence, step: FittedStep, ratio: float) -> bool:
    """A factor of the replicas may make up for a loss that is no plain mean, or come from a fixed world size."""
    count = len(replicas(evidence).models)
    plain = is_an_average(step.fed) and near(counted(step.fed) or 0, 1) and not step.fed[0].dropped
    if near(ratio, evidence.world) or (count > 1 and near(ratio, count)):
        return not plain or not (peers(evidence)[0] or agreement(evidence).reduced_in_the_step)
    return count > 1 and near(ratio * count, 1) and not plain


def _pairs(evidence: Evidence) -> list[tuple[list[Taken], Taken]]:
    """For each optimizer, the ranks' steps without a shift, and the first step of one process."""
    ranks, single_process = (
        trials.steps_by_optimizer(job) for job in (evidence.job.trial, evidence.job.single_process)
    )
    if len(ranks) != len(single_process):
        return []
    return [
        (of_kind(ours, MadeUp.PLAIN), theirs[0])
        for ours, theirs in zip(ranks, single_process)
        if of_kind(ours, MadeUp.PLAIN)
    ]


def _spread_of_the_clipped_norm(evidence: Evidence) -> float:
    """A clip by the true norm leaves its limit. One that adds norms up, or counts copies twice, leaves what varies."""
    spreads = []
    for steps, labels in zip(trials.steps_by_optimizer(evidence.job.trial), trials.labels_by_optimizer(evidence)):
        for plain, uneven in zip(of_kind(steps, MadeUp.PLAIN), of_kind(steps, MadeUp.UNEVEN)):
            spreads.append(abs(uneven.norm(labels) / plain.norm(labels) - 1) if plain.norm(labels) else math.inf)
    return max(spreads, default=math.inf)


def _gradient_against_one_process(evidence: Evidence, step: FittedStep) -> Found:
    bound, errors = trials.bound(evidence), []
    why = evidence.job.why_no_single_process or "the script does not take the same steps as one process"
    for (ours, theirs), labels in zip(_pairs(evidence), trials.labels_by_optimizer(evidence)):
        ratio = ours[0].norm(labels) / theirs.norm() if theirs.norm() else math.nan
        repeats = len(ours) > 1 and change(ours[1].gradients(), ours[0].gradients()) <= bound
        alike = ours[0].reports[0].backwards == theirs.reports[0].backwards
        if abs(ratio - 1) <= bound:
            errors.append(abs(ratio - 1))
        elif repeats and alike and ratio > 0 and not _may_be_meant(evidence, step, ratio):
            summary = (
                f"the optimizer gets {ratio:.3g} times the gradient that it would in one process, on the same "
                "made-up gradients"
            )
            cause = wrong_mean.unlike_one_process(evidence, step, theirs.reports[0].edit, trials.is_sharded(evidence))
            return cause.behind(Measure(Comparison.REPLAY, step.number, abs(ratio - 1), bound), summary)
        else:
            errors, why = [], "the factor depends on the data, or on how the loss is scaled"
            break
    if errors:
        return Verified(
            "one process hands the optimizer the same, after hooks, scaling and clipping", max(errors), bound
        )
    if summed := wrong_mean.needless_sum(step.fed):
        text = f"{summed.location or 'the script'} all-reduces a value that is the same on every rank"
        return Gap(f"one process ({why}): {text}", Doubt.GRADIENTS_CHANGED)
    if not step.fit.edited and (spread := _spread_of_the_clipped_norm(evidence)) <= bound:
        return Verified(
            "the script clips by the norm of the whole gradient, whichever shards have most of it", spread, bound
        )
    if trials.is_sharded(evidence) and (step.fit.edited or any(window.began.sums for window in step.fed)):
        text = "the script changes its shards of the gradient, and not by a clip at the norm of the whole"
        return Gap(f"one process ({why}): {text}", Doubt.GRADIENTS_CHANGED)
    return Limit(f"whether the numbers by which the script scales or clips gradients depend on the world size: {why}")


def _update_against_one_process(evidence: Evidence, name: str, line: str | None) -> Found:
    step, reduces, errors = fits(evidence).steps[0], agreement(evidence).reduced_in_the_step, []
    for ours, theirs in _pairs(evidence):
        seen, wanted = ours[0].updates(each_once=True), theirs.updates()
        if seen.keys() != wanted.keys() or not size(seen) or not size(wanted):
            continue
        ratio = size(seen) / size(wanted)
        scaled = ours[0].steps[0].learning_rates != theirs.steps[0].learning_rates  # by the world size, on purpose
        error = change(seen, wanted, ratio if scaled or _may_be_meant(evidence, step, ratio) else 1.0)
        noise = change(ours[1].updates(), ours[0].updates()) if len(ours) > 1 else math.inf
        if error > max(_UPDATE_BOUND, _CLEAR_OF_NOISE * noise):
            summary = f"{name} moves the weights differently than in one process (relative difference {error:.2g})"
            cause = Cause(shard_local_update.BUG, "updates a shard by a rule that needs the whole tensor", line)
            if reduces:
                summed = near(ratio, len(replicas(evidence).models))
                bug = gradients_not_averaged.BUG if summed else update_depends_on_ranks.BUG
                cause = Cause(bug, "adds the ranks' gradients up" if summed else "reduces and applies them", line)
            return cause.behind(Measure(Comparison.UPDATE, step.number, error, _UPDATE_BOUND), summary)
        errors.append(error)
    if errors and max(errors) <= _UPDATE_BOUND:
        return Verified(f"{name} moves the weights as it does in one process", max(errors), _UPDATE_BOUND)
    why = evidence.job.why_no_single_process or "it could not repeat a step that moves the weights"
    if reduces:
        return Limit(f"whether {name} averages the gradients or adds them up, which takes one process: {why}")
    return Gap(f"what {name} makes of each shard, which takes one process: {why}", Doubt.SHARD_UPDATE_UNPROVEN)


def _element_by_element(evidence: Evidence, optimizer: OwnOptimizer) -> Found:
    """The update of one half of a flat shard must not depend on the gradient of the other."""
    errors, silent = [], True
    for steps in trials.steps_by_optimizer(evidence.job.trial):
        plain = of_kind(steps, MadeUp.PLAIN)
        for halved in of_kind(steps, MadeUp.HALVED) if len(plain) > 1 and size(plain[0].updates()) else ():
            wanted = plain[0].second_halves()
            noise, error = (change(each.second_halves(), wanted) * size(wanted) for each in (plain[1], halved))
            errors.append(max(0.0, error - _CLEAR_OF_NOISE * noise) / size(plain[0].updates()))
            silent &= all(end.silent for end in halved.ends)
    if errors and max(errors) <= _UPDATE_BOUND:
        return Verified(
            f"{optimizer.name} works element by element, as flat shards require", max(errors), _UPDATE_BOUND
        )
    if not errors or not silent:  # with collectives, it may put the layers together
        return Limit(f"what {optimizer.name} makes of each flat shard")
    summary = f"{optimizer.name} takes a flat shard for a whole tensor, so its update depends on the number of ranks"
    detail = "updates a shard by a rule that is not element by element"
    return Finding(shard_local_update.BUG, summary, detail, optimizer.location, 1)


def _limits_against_one_process(evidence: Evidence) -> Found:
    ours = {clip.location: clip.limit for window in reversed(evidence.on_rank(0)) for clip in window.clips}
    theirs = [
        limit
        for steps in trials.steps_by_optimizer(evidence.job.single_process)
        for limit in steps[0].reports[0].limits
    ]
    first = evidence.steps[0][0]
    scales = {clip.limit for window in evidence.on_rank(0) for clip in window.clips}
    for line, limit in theirs:
        ratio = ours.get(line, limit) / limit if limit else 1.0
        # A limit that changes from step to step follows the gradients, which were made up.
        if not near(ratio, 1) and len(scales) <= len(ours) and is_an_average(evidence.steps[0]):
            summary = f"the limit of the clip is {ours[line]:.3g}, and {limit:.3g} in one process"
            detail = "clips at a limit that depends on the number of ranks"
            return Finding(update_depends_on_ranks.BUG, summary, detail, line, first.number, first.stepped)
    if theirs:
        return Verified("the limit of the script's clip does not depend on the number of ranks")
    why = evidence.job.why_no_single_process or "the script does not take a step as one process"
    return Limit(f"whether the limit of the script's clip depends on the world size, which takes one process: {why}")


@rule(RuleGroup.SUM, Needs.STEPS_OF_EVERY_RANK)
def one_process_does_the_same(evidence: Evidence) -> Iterator[Found]:
    if agreement(evidence).divergence or verdict_on_the_mean(evidence) or not fits(evidence).steps:
        return
    edited, own = trials.edited_step(evidence), trials.own_update(evidence)
    if trials.clips_by_the_script(evidence):
        yield _limits_against_one_process(evidence)
    if edited:
        yield _gradient_against_one_process(evidence, edited)
    elif not agreement(evidence).reduced_in_the_step:
        yield Verified("the optimizer gets the mean of the ranks' gradients, times one factor for all of them")
    if own:
        yield _update_against_one_process(evidence, own.name, own.location)
    if flat := trials.on_flat_shards(evidence):
        yield _element_by_element(evidence, flat)
