"""Whether the ranks hold the same gradients and weights, and the step at which they part."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

from ...core import parity
from ...core.outcome import Comparison, Measure
from ...core.trace import Step, Trace
from ..evidence import Evidence, agree, derived
from ..windows import Windows

_Held = TypeVar("_Held")


class Apart(Enum):
    """How the ranks part."""

    NOT_FINITE = auto()
    FOR_A_WHILE = auto()  # as in local SGD
    IN_GRADIENTS = auto()
    IN_WEIGHTS = auto()


@dataclass(frozen=True)
class Parting:
    """The first comparison between the ranks that fails, at the step of ``windows``."""

    how: Apart
    difference: Measure
    windows: Windows

    @property
    def worst(self) -> str:
        """The parameter that differs most."""
        return next(iter(self.difference.parameters or self.windows[0].step.gradients))


@dataclass(frozen=True)
class Agreement:
    """``steps`` is the number of steps before the ranks part."""

    measures: tuple[Measure, ...]
    steps: int
    parting: Parting | None = None


@derived
def exempt(evidence: Evidence) -> frozenset[str]:
    """Parameters that may differ between ranks, and constants such as a mask of -inf."""
    names = evidence.ignored | evidence.private
    first = evidence.steps[0][0]
    for name, held in first.step.before.items():
        if not held.finite and name not in first.began.trainable:
            names.add(name)
    return frozenset(names)


def _without(step: Step, names: frozenset[str]) -> Step:
    if not names:  # then its tensors stay on disk
        return step

    def rest(held: Mapping[str, _Held]) -> dict[str, _Held]:
        return {name: tensor for name, tensor in held.items() if name not in names}

    return dataclasses.replace(step, gradients=rest(step.gradients), before=rest(step.before), after=rest(step.after))


def _trained(evidence: Evidence, difference: Measure) -> bool:
    """Local SGD does not explain a frozen teacher that starts apart, even if it is overwritten later."""
    trainable = evidence.steps[difference.step - 1][0].began.trainable
    return not difference.parameters or any(name in trainable for name in difference.parameters)


def _averaged_later(steps: Sequence[Sequence[Step]], difference: Measure) -> bool:
    """Local SGD, or an optimizer that does the syncing: the weights move, and are the same again."""
    apart = False
    for same in steps[difference.step - 1 :]:
        if apart and agree(step.before for step in same):
            return True
        together = agree(step.after for step in same)
        moved = any(same[0].after[name].digest != same[0].before[name].digest for name in difference.parameters)
        if together and (apart or moved):
            return True
        apart = not together
    return False


@derived
def agreement(evidence: Evidence) -> Agreement:
    steps = []
    for windows in evidence.steps:
        steps.append([_without(window.step, exempt(evidence)) for window in windows])
    measures = tuple(parity.compare_ranks(list(map(Trace, zip(*steps)))))
    difference = parity.first_difference(measures)
    if not difference:
        return Agreement(measures, len(steps))
    if difference.detail.endswith("is not finite"):
        how = Apart.NOT_FINITE
    elif _trained(evidence, difference) and _averaged_later(steps, difference):
        how = Apart.FOR_A_WHILE
    else:
        how = Apart.IN_GRADIENTS if difference.comparison is Comparison.RANK_GRADIENTS else Apart.IN_WEIGHTS
    return Agreement(measures, difference.step - 1, Parting(how, difference, evidence.steps[difference.step - 1]))


def parted(evidence: Evidence, how: Apart) -> Parting | None:
    """The parting, if it is of this kind."""
    parting = agreement(evidence).parting
    return parting if parting and parting.how is how else None
