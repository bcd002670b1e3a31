"""Whether the synced gradient is the mean of the ranks' own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...catalogue.entries import clip_before_sync, gradients_not_averaged
from ...core import parity
from ...core.events.backward import BackwardRan
from ...core.events.model import CommHookRegistered
from ...core.outcome import Comparison
from ...core.text import some
from ..derived.fits import FittedStep, fits, replay
from ..derived.multipliers import mass, near
from ..evidence import Evidence
from ..finding import Doubt, Finding, Gap, Verified
from ..replay import evenly, factor_of_first_sync
from ..rule import Found, Needs, Topic, rule
from ..windows import Window


@rule(Topic.SYNC, Needs.STEPS_OF_EVERY_RANK)
def steps_replayed(evidence: Evidence) -> Iterator[Found]:
    fitted = fits(evidence)
    for step in fitted.steps:
        yield step.fit.measure
    if fitted.steps and fitted.complete:
        measures = [step.fit.measure for step in fitted.steps]
        yield Verified.by("the synced gradient is made up of the ranks' own, at every step", measures)
    if fitted.unseen:
        yield Gap(
            f"one process: the gradients of {some(fitted.unseen)} do not come from backward()",
            Doubt.GRADIENTS_SET_BY_HAND,
        )
    elif fitted.misfit and not fitted.early_clip:
        measure = fitted.misfit.fit.measure
        size = f"relative difference {measure.error:.2g} at step {measure.step}"
        yield Gap(
            f"one process: the script changes gradients before or while it syncs them ({size})", Doubt.GRADIENTS_CHANGED
        )


@rule(Topic.SYNC, Needs.STEPS_OF_EVERY_RANK)
def clipped_before_sync(evidence: Evidence) -> Iterator[Found]:
    step, line = fits(evidence).misfit, fits(evidence).early_clip
    if step and line:
        measure = replay(evidence, step.windows).against(evenly, Comparison.LARGE_BATCH)
        detail = "clips a part of the step's gradient, before the other ranks' or micro-batches' are added"
        yield Finding(clip_before_sync.BUG, parity.describe(measure), detail, line, measure.step, measure.parameters)
        yield step.fit.measure


def _loss_divided_by_world(backwards: Sequence[BackwardRan], world: int) -> bool:
    if len(backwards) == world:  # then the division is for the accumulation
        return False
    for backward in backwards:
        for factor in backward.loss.factors:
            if near(factor * world, 1):
                return True
    return False


def _off_by_world_size(step: FittedStep) -> bool:
    """A factor of the world size that is applied to the gradient, so that the loss does not show it."""
    windows, factor = step.windows, step.fit.factor or 1.0
    world, backwards = len(windows), windows[0].micro_batches
    leading = backwards[-1].loss.leading if backwards else None
    if not leading or any(window.dropped for window in windows):
        return False
    counted = mass(windows) * (1 if leading.mean else leading.count * leading.inside)
    if near(factor, 1 / world):
        return near(counted, 1)
    averaged = leading.mean or near(counted, 1)
    made_up_for = _loss_divided_by_world(backwards, world) or near(counted * factor, 1)
    return near(factor, world) and averaged and not made_up_for


@rule(Topic.SYNC, Needs.STEPS_OF_EVERY_RANK)
def not_averaged(evidence: Evidence) -> Iterator[Found]:
    fitted = fits(evidence)
    if not (fitted.complete and fitted.steps and all(map(_off_by_world_size, fitted.steps))):
        return
    first, factor = fitted.steps[0].windows[0], fitted.steps[0].fit.factor or 1.0
    hooks = evidence.of(CommHookRegistered)
    if hooks and near(fitted.steps[0].fit.shares[0], factor):  # the factor is there when the backward ends
        yield _by_the_hook(hooks[0], first, factor)
        return
    yield Finding(
        gradients_not_averaged.BUG,
        f"gradients are {factor:.3g} times those of one process from optimizer step {first.number}",
        "adds the ranks' gradients up" if factor > 1 else "steps on an average that was divided again",
        first.began.collectives.get("all_reduce") or first.began.location,
        first.number,
        first.stepped,
    )


def _by_the_hook(hook: CommHookRegistered, window: Window, factor: float) -> Finding:
    does = "adds the ranks' gradients up" if factor > 1 else "divides by the world size twice"
    return Finding(
        gradients_not_averaged.BUG,
        f"synced gradients are {factor:.3g} times those of one process from optimizer step {window.number}",
        f"registers a communication hook that {does}",
        hook.location,
        window.number,
        window.stepped,
        advice="A communication hook replaces DDP's averaging. Have the hook divide the bucket by the world size "
        "exactly once, as in bucket.buffer().div_(world_size) before the all_reduce.",
    )


@rule(Topic.SYNC, Needs.STEPS_OF_EVERY_RANK)
def hook_compounds(evidence: Evidence) -> Iterator[Found]:
    """Where every micro-batch is synced, a hook's factor is applied to the earlier ones again, and nothing fits."""
    misfit, hooks = fits(evidence).misfit, evidence.of(CommHookRegistered)
    factor = factor_of_first_sync(misfit.windows) if misfit and hooks else None
    if misfit and factor and (near(factor, evidence.world) or near(factor * evidence.world, 1)):
        yield _by_the_hook(hooks[0], misfit.windows[0], factor)
