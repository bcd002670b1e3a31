"""Values that cross ranks and leave their gradient behind."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ...catalogue.entries import collective_drops_gradients
from ...core.events.backward import GradientDropped
from ..derived.fits import FittedStep, fits
from ..derived.multipliers import TOLERANCE, mass, near
from ..evidence import Evidence
from ..finding import Finding
from ..rule import Found, Needs, Topic, rule


def _summed_over_ranks(step: FittedStep) -> bool:
    """Each rank holds its share of one global gradient, so the sum over ranks is right, and the mean too small."""
    world, backwards = len(step.windows), step.windows[0].micro_batches
    for backward in backwards:
        for constant in backward.loss.constants:
            if near(constant, world) or (near(constant * len(backwards), world) and constant != 1):
                return True
    return near(step.fit.factor or 0, world)


def _made_up_for(drop: GradientDropped, step: FittedStep) -> bool:
    """A loss that is all-reduced and not divided keeps its own gradient whole."""
    return drop.scaled or (drop.scalar and mass(step.windows) > 1 - TOLERANCE) or _summed_over_ranks(step)


@rule(Topic.LOST_GRADIENTS, Needs.STEPS_OF_EVERY_RANK)
def collective_without_gradient(evidence: Evidence) -> Iterator[Found]:
    for step in fits(evidence).steps:
        first = step.windows[0]
        for drop in itertools.chain.from_iterable(window.dropped for window in step.windows):
            if not _made_up_for(drop, step):
                yield Finding(
                    collective_drops_gradients.BUG,
                    f"gradients differ from one process on the same samples from optimizer step {first.number}",
                    f"feeds the result of {drop.collective} to the loss, and no gradient flows back between ranks",
                    drop.location,
                    first.number,
                    first.stepped,
                )
                return
