"""Whether copies hold the same gradients and weights, and the step at which they diverge."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

from ...core import parity
from ...core.events.model import Wrapped
from ...core.outcome import Comparison, Measure
from ...core.trace import Step, Trace
from ..evidence import Evidence, agree, derived
from ..windows import Window, Windows
from .replicas import name_in, replicas, unreadable, weights_before

_Held = TypeVar("_Held")


class Apart(Enum):
    """How the copies diverge."""

    NOT_FINITE = auto()
    FOR_A_WHILE = auto()  # as in local SGD
    IN_LOSS_SCALE = auto()
    IN_GRADIENTS = auto()
    IN_WEIGHTS = auto()


@dataclass(frozen=True)
class Divergence:
    """The first comparison between copies that fails, at the step of ``windows``: those of the ranks concerned."""

    how: Apart
    difference: Measure
    windows: Windows

    @property
    def worst(self) -> str:
        """The parameter that differs most."""
        return next(iter(self.difference.parameters or self.windows[0].step.gradients))


@dataclass(frozen=True)
class Agreement:
    """``steps`` is the number of steps before the copies diverge.

    The optimizer gets different gradients for the copies of what is ``reduced_in_the_step``, and keeps them alike.
    """

    measures: tuple[Measure, ...]
    steps: int
    divergence: Divergence | None = None
    reduced_in_the_step: tuple[str, ...] = ()


@derived
def exempt(evidence: Evidence) -> frozenset[str]:
    """Parameters that may differ between ranks, and constants such as a mask of -inf."""
    names = set(evidence.private)
    trained = set[str]().union(*{window.began.trainable for window in evidence.windows})
    first = evidence.steps[0][0]
    for wrap in evidence.of(Wrapped):
        names.update(set(wrap.ignored) - trained, wrap.delayed)
    for name, held in first.step.before.items():
        if not held.finite and name not in trained and not (first.last and name in first.last.own):
            names.add(name)
    return frozenset(names)


def by_label(evidence: Evidence, position: int, tensors: Mapping[str, _Held]) -> Mapping[str, _Held]:
    """Copies then have one key, and nothing else has."""
    grouped, left_out = replicas(evidence), exempt(evidence)
    if not grouped.split and not left_out:  # then the tensors stay on disk
        return tensors
    return {grouped.label(position, name): tensors[name] for name in tensors if name not in left_out}


def readable(evidence: Evidence, tensors: Mapping[str, _Held]) -> Mapping[str, _Held]:
    hidden = unreadable(evidence)
    return {name: tensors[name] for name in tensors if name not in hidden} if hidden else tensors


def _comparable(evidence: Evidence, window: Window) -> Step:
    step, position = window.step, window.position
    if not (replicas(evidence).split or exempt(evidence) or unreadable(evidence)):
        return step
    return dataclasses.replace(
        step,
        gradients=by_label(evidence, position, readable(evidence, step.gradients)),
        before=by_label(evidence, position, weights_before(evidence, window)),
        after={} if window.began.pieces else by_label(evidence, position, readable(evidence, step.after)),
    )


def with_names(measure: Measure) -> Measure:
    """In place of labels."""
    names = tuple(dict.fromkeys(map(name_in, measure.parameters)))
    return dataclasses.replace(measure, parameters=names) if names else measure


def _moved(step: Step, labels: Sequence[str]) -> bool:
    held = step.after.keys() & step.before.keys() & set(labels)
    return any(step.after[label].digest != step.before[label].digest for label in held)


def _averaged_later(steps: Sequence[Sequence[Step]], difference: Measure) -> bool:
    """The trained weights move apart, and are the same again."""
    if not any(_moved(step, difference.parameters) for same in steps for step in same):
        return False  # a frozen teacher that starts apart, and is overwritten later
    apart = False
    for same in steps[difference.step - 1 :]:
        together = agree(step.after for step in same)
        if apart and (together or agree(step.before for step in same)):
            return True
        apart = not together
    return False


def _loss_scales(evidence: Evidence) -> Measure | None:
    for windows in () if replicas(evidence).pipeline else evidence.steps:
        scales = sorted({window.step.loss_scale for window in windows})
        if len(scales) > 1:
            shown = f"{scales[0]:g} and {scales[-1]:g}"
            return Measure(Comparison.RANK_GRADIENTS, windows[0].number, math.inf, 0.0, detail=shown)
    return None


def _reduced_in_the_step(steps: Sequence[Sequence[Step]], failed: Sequence[Measure]) -> tuple[str, ...]:
    if not failed or any(
        measure.comparison is Comparison.RANK_WEIGHTS or not math.isfinite(measure.error) for measure in failed
    ):
        return ()
    labels = list(dict.fromkeys(label for measure in failed for label in measure.parameters))
    moved = any(_moved(step, labels) for same in steps for step in same)
    return tuple(dict.fromkeys(map(name_in, labels))) if moved else ()


@derived
def agreement(evidence: Evidence) -> Agreement:
    steps = [[_comparable(evidence, window) for window in windows] for windows in evidence.steps]
    measures = parity.compare_ranks(list(map(Trace, zip(*steps))))
    reduced = _reduced_in_the_step(steps, [measure for measure in measures if not measure.holds])
    if reduced:
        measures = [measure for measure in measures if measure.holds]
    difference, scales = parity.first_difference(measures), _loss_scales(evidence)
    if scales and (not difference or scales.step <= difference.step):
        difference, how = scales, Apart.IN_LOSS_SCALE
    elif not difference:
        return Agreement(tuple(map(with_names, measures)), len(steps), reduced_in_the_step=reduced)
    elif difference.detail.endswith("is not finite"):
        how = Apart.NOT_FINITE
    elif _averaged_later(steps, difference):
        how = Apart.FOR_A_WHILE
    else:
        how = Apart.IN_GRADIENTS if difference.comparison is Comparison.RANK_GRADIENTS else Apart.IN_WEIGHTS
    windows = list(evidence.steps[difference.step - 1])
    for worst in difference.parameters[:1]:
        same = steps[difference.step - 1]
        windows = [window for window, step in zip(windows, same) if worst in step.before or worst in step.gradients]
    divergence = Divergence(how, with_names(difference), windows)
    return Agreement(tuple(map(with_names, measures)), difference.step - 1, divergence)
