"""Micro-batches that do not add up to one large batch. One process would share these faults."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...catalogue.entries.training_loop import (
    accumulation_scale,
    gradients_not_zeroed,
    micro_batches_discarded,
    short_accumulation_window,
    trainer_loss_scale,
)
from ...core.events.backward import BackwardRan, Caller, TrainerSeen
from ..evidence import Evidence, derived
from ..finding import Finding
from ..measurements.multipliers import near
from ..rule import Found, RuleGroup, rule
from ..windows import Window

# Gradients that are never reset look like ever longer accumulations.
_MISLED_BY = (gradients_not_zeroed.BUG,)
_SAME_CONSTANT = 1e-3  # a framework divides by a Python number, which is exact but for float32
_IN_THE_TRAINER = (
    "Sum the loss and divide it by num_items_in_batch. Or keep the mean, and set loss_is_scaled_for_ga = False on the "
    "Trainer (model_accepts_loss_kwargs on older releases), with model.accepts_loss_kwargs = False."
)
_DIVIDED_TWICE = "Remove your own division by the number of micro-batches."
_NEVER_DIVIDED = "Call accelerator.backward(loss), not loss.backward(), or divide by the number of micro-batches."
_MORE_THAN_ONCE = 1.5  # a step counts its loss once if it is scaled right, and at least twice if not


def _is_a_mean_from_one_line(window: Window) -> bool:
    """Only a mean over each micro-batch has a right scale: a sum has none."""
    lines = set()
    for backward in window.micro_batches:
        if not (backward.loss.leading and backward.loss.leading.mean):
            return False
        lines.add(backward.location)
    return len(lines) == 1


@derived
def _steps_of_means(evidence: Evidence) -> tuple[Window, ...]:
    return tuple(filter(_is_a_mean_from_one_line, evidence.on_rank(0)))


def _full_step(evidence: Evidence) -> Window | None:
    """The first with the most micro-batches, if the script accumulates."""
    full = max(_steps_of_means(evidence), key=lambda window: len(window.micro_batches), default=None)
    return full if full and len(full.micro_batches) > 1 else None


def _line_of_the_loss(evidence: Evidence) -> str | None:
    """Only the run's first loss knows its lines."""
    backwards = evidence.steps[0][0].backwards
    return backwards[0].loss_location if backwards else None


def _same(value: float, wanted: float) -> bool:
    return math.isclose(value, wanted, rel_tol=_SAME_CONSTANT)


def _misscaled(window: Window, world: int) -> tuple[float, str, str] | None:
    """The factor, the cause and the advice. A framework promises the mean, but a script may sum on purpose."""
    count, backward = len(window.micro_batches), window.micro_batches[0]
    factor = math.prod(backward.loss.factors) / backward.scale
    frameworks = set(backward.callers) - {Caller.LIGHTNING_MANUAL_BACKWARD}
    # For a loss that it takes to be divided by the global count, the Trainer also undoes DDP's average.
    undivided = _same(factor, 1) or _same(factor, world)
    counted_often = window.leading_multipliers[0] * count > _MORE_THAN_ONCE * factor
    if Caller.TRAINER_TRAINING_STEP in frameworks and undivided and counted_often:
        detail = "is a mean over one micro-batch, and the Trainer takes it for a share of the step"
        return count * factor, detail, _IN_THE_TRAINER
    divisions = sum(_same(divisor, count) for divisor in backward.loss.divisors)
    if backward.promised_divisor == count and not divisions and _same(factor, 1) and counted_often:
        detail = f"is a mean over one micro-batch, and is never divided by the {count} that the framework accumulates"
        return count, detail, _NEVER_DIVIDED
    twice = divisions > 1
    mean_of_two_terms = count == 2 and len(backward.loss.terms) != 1  # as in (a + b) / 2
    if frameworks and twice and not mean_of_two_terms and _same(factor * count**2, 1):
        return (
            1 / count,
            "is divided by the number of micro-batches, and the framework divides it again",
            _DIVIDED_TWICE,
        )
    return None


def _is_a_plain_mean(backward: BackwardRan, applied: float) -> bool:
    """Whether nothing but the Trainer's factor scales it down, as a division by the step's count would."""
    loss = backward.loss
    own = (loss.leading.gradient if loss.leading else 0.0) / applied
    mean_of_two_terms = len(loss.terms) > 1 and near(own, 1 / 2) and any(near(by, 2) for by in loss.divisors)
    return own > 1 or near(own, 1) or mean_of_two_terms


@rule(RuleGroup.ACCUMULATION, superseded_by=_MISLED_BY)
def trainer_takes_a_mean_for_a_share(evidence: Evidence) -> Iterator[Found]:
    trainers, steps = evidence.of(TrainerSeen), _steps_of_means(evidence)
    if not trainers or not steps or trainers[0].own_loss or not trainers[0].counts:
        return
    full = _full_step(evidence) or steps[0]
    count = len(full.micro_batches)
    applied = (evidence.world if trainers[0].averages_tokens else 1) / (count if trainers[0].divides else 1)
    if applied * count > _MORE_THAN_ONCE and all(_is_a_plain_mean(each, applied) for each in full.micro_batches):
        summary = (
            f"gradients are {applied * count:.3g} times those of one large batch from optimizer step {full.number}"
        )
        detail = "trains a model whose loss ignores num_items_in_batch"
        yield Finding(trainer_loss_scale.BUG, summary, detail, _line_of_the_loss(evidence), full.number, full.stepped)


@rule(RuleGroup.ACCUMULATION, superseded_by=(*_MISLED_BY, trainer_loss_scale.BUG))
def wrong_scale(evidence: Evidence) -> Iterator[Found]:
    full = _full_step(evidence)
    wrong = _misscaled(full, evidence.world) if full else None
    if not full or not wrong:
        return
    (factor, detail, advice), line = wrong, _line_of_the_loss(evidence)
    summary = f"gradients are {factor:.3g} times those of one large batch from optimizer step {full.number}"
    yield Finding(accumulation_scale.BUG, summary, detail, line, full.number, full.stepped, advice=advice)


@rule(RuleGroup.ACCUMULATION, superseded_by=_MISLED_BY)
def short_step(evidence: Evidence) -> Iterator[Found]:
    full = _full_step(evidence)
    if not full:
        return
    most, multiplier = len(full.micro_batches), full.leading_multipliers[0]
    if not any(near(factor * most, 1) for factor in full.micro_batches[0].loss.factors):
        return
    for window in _steps_of_means(evidence):
        count = len(window.micro_batches)
        if count < most and all(near(each, multiplier) for each in window.leading_multipliers):
            yield Finding(
                short_accumulation_window.BUG,
                f"gradients are {count / most:.3g} times those of one large batch at step {window.number}",
                f"is divided by {most} in a step that has only {count} of its {most} micro-batches",
                _line_of_the_loss(evidence),
                window.number,
                window.stepped,
            )
            return


def _count_discarded(window: Window, used: set[BackwardRan]) -> int:
    """Micro-batches from the step's own line that no step ever sees."""
    if not window.micro_batches:
        return 0
    kept, count = window.micro_batches[-1], 0
    if not any(math.isclose(divisor, len(window.backwards)) for divisor in kept.loss.divisors):
        return 0  # an inner loop does not divide its loss
    for backward in window.backwards:
        alike = backward.location == kept.location and backward.own.keys() == kept.own.keys()
        # Sharpness-aware training runs the same batch twice.
        if alike and backward not in used and backward.feed.inputs != kept.feed.inputs:
            count += 1
    return count


@rule(RuleGroup.ACCUMULATION, superseded_by=_MISLED_BY)
def discarded_micro_batches(evidence: Evidence) -> Iterator[Found]:
    windows = evidence.on_rank(0)
    used: set[BackwardRan] = set()
    for window in windows:
        used.update(window.micro_batches)
    wasteful = [window for window in windows if _count_discarded(window, used)]
    if len(wasteful) > max(1, len(windows) / 2):  # now and then, it may be a bad batch that was dropped
        first = wasteful[0]
        summary = f"each step leaves out {_count_discarded(first, used)} of its {len(first.backwards)} micro-batches"
        detail = "computes gradients that are reset before the optimizer steps"
        line = first.backwards[0].location
        yield Finding(micro_batches_discarded.BUG, summary, detail, line, first.number, first.stepped)
