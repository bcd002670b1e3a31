"""Why the optimizer gets another gradient than the mean of the ranks' own."""

from __future__ import annotations

from ...catalogue.entries.data import loss_depends_on_split
from ...catalogue.entries.sync import clip_before_sync, gradient_norm_overcounted, gradients_not_averaged
from ...catalogue.entries.sync import update_depends_on_ranks as depends_on_ranks
from ...core.events.backward import GradientHooked
from ...core.events.model import CommHookRegistered
from ...core.events.sharding import Exchanged, Sliced
from ...core.events.updates import Summed
from ..evidence import Evidence, agree
from ..measurements.agreement import by_label, readable
from ..measurements.fits import FittedStep
from ..measurements.multipliers import near
from ..measurements.replay import When
from ..measurements.replicas import replicas
from ..windows import Windows
from .cause import Cause

CLIP_BY_THE_WHOLE_NORM = (
    "All-reduce the squared norm over the ranks that hold one model between them, with what several of them hold alike "
    "counted once, and clip by its root. All-reduce any count that you divide by."
)
_DIVIDE_IN_THE_HOOK = (
    "A communication hook replaces DDP's averaging. Have the hook divide the bucket by the world size exactly once, as "
    "in bucket.buffer().div_(world_size) before the all_reduce."
)


def early_clip(evidence: Evidence, windows: Windows) -> Cause | None:
    """The line that clips a gradient which is not yet the whole step's."""
    last = windows[0].last
    for clips in zip(*(window.clips for window in windows)):
        held = [by_label(evidence, w.position, readable(evidence, c.gradients or {})) for w, c in zip(windows, clips)]
        if (last is not None and clips[0].after < last.number) or not agree(held):
            detail = "clips a part of the step's gradient, before the other ranks' or micro-batches' are added"
            return Cause(clip_before_sync.BUG, detail, clips[0].location)
    return None


def summing_hook(evidence: Evidence, factor: float) -> Cause | None:
    for hook in evidence.of(CommHookRegistered):
        does = "adds the ranks' gradients up" if factor > 1 else "divides by the world size twice"
        detail = f"registers a communication hook that {does}"
        return Cause(gradients_not_averaged.BUG, detail, hook.location, _DIVIDE_IN_THE_HOOK)
    return None


def layers_cut_across_samples(evidence: Evidence, line: str | None) -> Cause | None:
    """Each rank has samples of its own, and only a part of some layers. With experts, that is as it should be."""
    grouped = replicas(evidence)
    routed = any("all_to_all" in each.collective for each in evidence.of(Exchanged))
    if not grouped.split or routed or len(grouped.models) < evidence.world:
        return None
    advice = "Give the ranks of a tensor-parallel group the same batches: shard the data by the data-parallel rank."
    return Cause(loss_depends_on_split.BUG, "runs layers whose parts are on ranks with different samples", line, advice)


def not_averaged(evidence: Evidence, step: FittedStep, factor: float) -> Cause:
    began = step.fed[0].began
    if evidence.of(Sliced) and (cut := layers_cut_across_samples(evidence, step.fed[0].micro_batches[0].feed.location)):
        return cut
    in_the_backward = step.fit.when is When.AFTER_THE_BACKWARD and near(step.fit.shares[0], factor)
    detail = "adds the ranks' gradients up" if factor > 1 else "steps on an average that was divided again"
    by_hand = Cause(gradients_not_averaged.BUG, detail, began.collectives.get("all_reduce") or began.location)
    return (summing_hook(evidence, factor) if in_the_backward else None) or by_hand


def needless_sum(windows: Windows) -> Summed | None:
    """An all-reduce of what every rank has already, and which is no count."""
    for sums in zip(*(window.began.sums for window in windows)):
        values = sums[0].values
        if all(each.values == values for each in sums) and any(value % 1 for value in values):
            return sums[0]
    return None


def before_the_sum(evidence: Evidence, windows: Windows) -> Cause:
    """What treats each rank's own gradient in a way that does not add up."""
    for hook in evidence.of(GradientHooked):
        detail = "is a gradient hook, which gets each rank's own gradient before the sync"
        advice = "Remove the hook. Clip or scale .grad after the backward instead, and not by the world size."
        return Cause(depends_on_ranks.BUG, detail, hook.location or windows[0].began.location, advice)
    advice = "Add the ranks' gradients up first, with equal weights. Clip, round or choose among them only after that."
    for registered in evidence.of(CommHookRegistered):
        detail = "registers a communication hook whose result is no function of the gradients' sum"
        return Cause(depends_on_ranks.BUG, detail, registered.location, advice)
    began = windows[0].began
    line = next(iter(began.collectives.values()), began.own_optimizer.location if began.own_optimizer else None)
    return Cause(
        depends_on_ranks.BUG,
        "leaves some ranks' gradients out, or combines them in another way than a sum",
        line or began.location,
        advice,
    )


def unlike_one_process(evidence: Evidence, step: FittedStep, edit: str | None, sharded: bool) -> Cause:
    """``edit`` is the last line that scaled a tensor on the way to the step."""
    first, summed = step.fed[0], needless_sum(step.fed)
    if summed:
        detail = "all-reduces a value that is already the same on every rank"
        return Cause(gradient_norm_overcounted.BUG, detail, summed.location)
    line = edit or next((clip.location for clip in first.clips), first.began.location)
    if not edit and evidence.of(GradientHooked):
        return before_the_sum(evidence, step.windows)
    if not sharded:
        return Cause(depends_on_ranks.BUG, "clips or scales by a number that depends on the ranks", line)
    advice = (
        "For a norm, all-reduce the squared norms of the shards, count what several ranks hold alike once, and then "
        f"take the root. {depends_on_ranks.BUG.advice}"
    )
    return Cause(depends_on_ranks.BUG, "clips or scales shards by a number that depends on the ranks", line, advice)
