"""Whether the optimizer gets what one process would hand it. The comparison decides, and the rest names the cause."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from ...catalogue.entries import (
    clip_before_sync,
    gradient_norm_overcounted,
    gradients_not_averaged,
    shard_local_scale,
    update_depends_on_ranks,
)
from ...core.events.model import CommHookRegistered
from ...core.events.sharding import Sharded
from ..derived.fits import fits
from ..derived.handover import Change, Compared, acted, changes, same_loss_alone
from ..derived.multipliers import near
from ..evidence import Evidence
from ..finding import Doubt, Finding, Gap, Limit, Verified
from ..rule import Found, Needs, Topic, rule

_ROOTS = (0.5, -0.5)  # of the number of ranks: what a sum of squares that is off by it does to a norm
_POWERS = (1, -1, 2, -2, *_ROOTS)
_NAMED_ELSEWHERE = (gradients_not_averaged.BUG, clip_before_sync.BUG, shard_local_scale.BUG)


def _is_a_power(ratio: float, world: int, powers: Sequence[float]) -> bool:
    return any(near(ratio, world**power) for power in powers)


def _cause(evidence: Evidence, change: Change, compared: Compared) -> Finding | None:
    """``None`` if the difference may come from the data, which one process does not share, and not from the ranks."""
    measure, began = compared.measure, change.step.windows[0].began
    size = f"relative difference {measure.error:.2g}"
    if near(abs(compared.ratio - 1), measure.error):
        size = f"{compared.ratio:.3g} times as large"
    summary = f"gradients reach the optimizer otherwise than in one process from optimizer step {measure.step} ({size})"
    found = Finding(update_depends_on_ranks.BUG, summary, step=measure.step, parameters=measure.parameters)
    same_loss, hook, summed = same_loss_alone(evidence, change), change.hook, change.needless_sum
    by_world = same_loss and _is_a_power(compared.ratio, evidence.world, _POWERS)
    by_root = _is_a_power(compared.ratio, evidence.world, _ROOTS)
    if summed and (same_loss or by_root):
        detail = "all-reduces a value that is already the same on every rank"
        return dataclasses.replace(found, bug=gradient_norm_overcounted.BUG, detail=detail, location=summed.location)
    if hook and (by_world or (same_loss and not hook.only_scales)):
        detail = "is a gradient hook, which gets each rank's own gradient before the sync"
        advice = "Remove the hook. Clip or scale .grad after the backward instead, and not by the world size."
        return dataclasses.replace(found, detail=detail, location=hook.location or began.location, advice=advice)
    sharded = bool(evidence.of(Sharded)) and (by_root or (same_loss and _repeated_from_the_start(evidence, change)))
    if not (by_world or sharded):
        return None
    comm_hooks = evidence.of(CommHookRegistered)
    if comm_hooks and not any(report.edited or report.clip for report in change.reports):
        detail = "registers a communication hook that does not average the ranks' gradients"
        advice = "Have the hook divide the bucket by the world size exactly once, as allreduce_hook does."
        return dataclasses.replace(found, detail=detail, location=comm_hooks[0].location, advice=advice)
    line = compared.alone.edit or change.clip or began.location
    if sharded:
        detail = "clips or scales shards by a number that depends on the ranks"
        advice = f"{shard_local_scale.BUG.advice} {update_depends_on_ranks.BUG.advice}"
        return dataclasses.replace(found, detail=detail, location=line, advice=advice)
    return dataclasses.replace(found, detail="clips or scales by a number that depends on the ranks", location=line)


def _doubt(evidence: Evidence, change: Change) -> str:
    """Why it is not enough that all ranks made the same change to the same gradient, or the empty string."""
    summed, hook = change.needless_sum, change.hook
    if summed:
        return f"{summed.location or 'the script'} all-reduces a value that is the same on every rank"
    if hook and not hook.only_scales:
        return f"the hook {f'at {hook.location} ' if hook.location else ''}changes each rank's own gradient"
    fit = change.step.fit
    if evidence.of(Sharded) and (change.clip or fit.factor is None or any(each.sums for each in change.reports)):
        return "the script changes its shards of the gradient"
    return ""


def _unexplained(evidence: Evidence, differing: Sequence[Change]) -> Change | None:
    """One process that had every earlier step as well has no reason left to differ."""
    for change in differing:
        if change.compared and same_loss_alone(evidence, change) and _repeated_from_the_start(evidence, change):
            return change
    return None


def _repeated_from_the_start(evidence: Evidence, change: Change) -> bool:
    ranks = evidence.job.alone.ranks if evidence.job.alone else ()
    return any(len(rank.trace.steps) >= change.number for rank in ranks)


@rule(Topic.SYNC, Needs.STEPS_OF_EVERY_RANK, superseded_by=_NAMED_ELSEWHERE)
def handed_over_as_by_one_process(evidence: Evidence) -> Iterator[Found]:
    if not fits(evidence).complete or not fits(evidence).steps:
        return
    changed = changes(evidence)
    if not changed:
        yield Verified("the optimizer gets the mean of the ranks' gradients, changed only by torch's own clipping")
        return
    measures = [change.compared.measure for change in changed if change.compared]
    differing = [change for change in changed if change.compared and not change.compared.measure.holds]
    for change in differing:
        finding = _cause(evidence, change, change.compared) if change.compared else None
        if finding:
            yield finding
            return
    acting = [change for change in changed if acted(evidence, change)]
    if not differing and any(change.compared for change in acting or changed):
        steps = ", ".join(str(measure.step) for measure in measures)
        what = f"one process hands the optimizer the same, after hooks, scaling and clipping, at steps {steps}"
        yield Verified.by(what, measures)
        if not acting:
            yield Limit("the script's own clipping, which left the gradients of these steps as they were")
        return
    unexplained = _unexplained(evidence, differing)
    doubts = filter(None, (_doubt(evidence, change) for change in changed))
    if unexplained and unexplained.compared:
        size = f"relative difference {unexplained.compared.measure.error:.2g} at step {unexplained.number}"
        yield Gap(f"one process: it changes the same gradient in another way ({size})", Doubt.GRADIENTS_CHANGED)
    elif doubt := next(doubts, ""):
        yield Gap(f"one process, which could not repeat the step: {doubt}", Doubt.GRADIENTS_CHANGED)
    else:
        yield Verified("every rank changes the synced gradient alike, and sums nothing that all of them hold")
        yield Limit("whether the numbers by which the script scales or clips gradients depend on the world size")
