"""The steps at which the script's own code changed the gradient, and what one process made of the same gradient."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ...core import parity
from ...core.events.backward import LossReading
from ...core.events.model import CommHookRegistered, Wrapped
from ...core.events.reference import HandedOver, Hook, SteppedAlone, Summed
from ...core.events.sharding import Sharded, ShardsUpdated
from ...core.outcome import Comparison, Measure
from ...core.trace import Step, Stored, Trace
from ..evidence import Evidence, derived
from ..replay import BOUND, COARSE_BOUND
from ..uncompiled import uncompiled
from .agreement import exempt
from .fits import FittedStep, fits
from .multipliers import near

# The script's arithmetic comes on top of the sync's rounding.
_BOUND = 10 * BOUND
_ENOUGH_CHANGES = 3  # one process repeats the steps up to that many


@dataclass(frozen=True)
class Compared:
    """``ratio`` is the size of the ranks' gradient over that of one process."""

    alone: SteppedAlone
    measure: Measure
    ratio: float


@dataclass(frozen=True)
class Change:
    """One step. ``reports`` has one for each rank."""

    step: FittedStep
    reports: tuple[HandedOver, ...]
    compared: Compared | None = None

    @property
    def number(self) -> int:
        return self.step.windows[0].number

    @property
    def kept(self) -> bool:
        return all(report.kept for report in self.reports)

    @property
    def hook(self) -> Hook | None:
        hooks = [report.hook for report in self.reports if report.hook]
        return min(hooks, key=lambda hook: hook.only_scales, default=None)

    @property
    def clip(self) -> str | None:
        return next((report.clip for report in self.reports if report.clip), None)

    @property
    def needless_sum(self) -> Summed | None:
        """An all-reduce of what every rank has already, and which is no count."""
        for sums in zip(*(report.sums for report in self.reports)):
            values = sums[0].values
            if all(each.values == values for each in sums) and any(value % 1 for value in values):
                return sums[0]
        return None


def _reports(evidence: Evidence, step: FittedStep) -> tuple[HandedOver, ...]:
    reports = []
    for trace, window in zip(evidence.traces, step.windows):
        index = next(index for index, taken in enumerate(trace.steps) if taken is window.step)
        report = next(iter(trace.of(HandedOver, index)), HandedOver())
        # One process cannot follow a step that is not each rank's next.
        reports.append(dataclasses.replace(report, kept=report.kept and index + 1 == window.number))
    return tuple(reports)


@derived
def _bound(evidence: Evidence) -> float:
    return COARSE_BOUND if evidence.of(CommHookRegistered) or evidence.steps[0][0].began.coarse else _BOUND


def _is_the_mean(evidence: Evidence, step: FittedStep) -> bool:
    return step.fit.factor is not None and abs(step.fit.factor - 1) <= _bound(evidence)


@derived
def _syncs_by_hand(evidence: Evidence) -> bool:
    return not evidence.of(Wrapped) and not evidence.of(Sharded)


def _size(gradients: Mapping[str, Stored | None]) -> float:
    return math.hypot(*(gradient.norm for gradient in gradients.values() if gradient))


def compare(evidence: Evidence, step: FittedStep, alone: SteppedAlone) -> Compared | None:
    applied = step.windows[0].step.gradients
    if set(applied) != set(alone.gradients):
        return None
    seen, wanted = {}, {}
    for name in set(applied) - exempt(evidence):
        ours, theirs = applied[name], alone.gradients[name]
        if (ours and ours.norm) or (theirs and theirs.norm):  # zeros stand for a gradient that is missing
            seen[name], wanted[name] = ours, theirs
    ranks, reference = Trace((Step(seen),)), Trace((Step(wanted),))
    measure = parity.compare_gradients([ranks], reference, Comparison.REPLAY, _bound(evidence))[0]
    ratio = _size(seen) / _size(wanted) if _size(wanted) else math.inf
    return Compared(alone, dataclasses.replace(measure, step=alone.number), ratio)


@derived
def changes(evidence: Evidence) -> tuple[Change, ...]:
    """At all other steps the optimizer gets the mean of the ranks' gradients, or what torch's clipping leaves of it."""
    alone = {}
    for rank in evidence.job.alone.ranks if evidence.job.alone else ():
        alone.update({stepped.number: stepped for stepped in rank.trace.of(SteppedAlone)})
    found = []
    for step in fits(evidence).steps:
        change = Change(step, _reports(evidence, step))
        edited = any(report.edited for report in change.reports) and not _syncs_by_hand(evidence)
        if edited or change.hook or change.clip or not _is_the_mean(evidence, step):
            compared = compare(evidence, step, alone[change.number]) if change.number in alone else None
            found.append(dataclasses.replace(change, compared=compared if change.kept else None))
    return tuple(found)


def last_step_alone(evidence: Evidence) -> int:
    """The step up to which one process should repeat the samples. 0 if it could add nothing."""
    if not fits(evidence).complete:
        return 0
    useful = []
    for change in changes(evidence):
        # Ranks that are weighed by their own counts have no gradient in common with one process.
        if change.kept and not change.step.fit.weighs_ranks:
            useful.append(change)
    acting = [change for change in useful if acted(evidence, change)]
    numbers = [change.number for change in (acting or useful)[:_ENOUGH_CHANGES]]
    return max([*numbers, *_steps_of_own_optimizers(evidence)[:_ENOUGH_CHANGES]], default=0)


def _steps_of_own_optimizers(evidence: Evidence) -> list[int]:
    """The sampled steps at which an optimizer that is not torch's has updated shards."""
    updated = {report.number for report in evidence.traces[0].of(ShardsUpdated)}
    numbers = []
    for step in fits(evidence).steps:
        if step.windows[0].number in updated and all(report.kept for report in _reports(evidence, step)):
            numbers.append(step.windows[0].number)
    return numbers


def acted(evidence: Evidence, change: Change) -> bool:
    """A clip whose limit is not reached writes the gradient back as it was."""
    window = change.step.windows[0]
    if change.hook or not _is_the_mean(evidence, change.step):
        return True
    before = next((clip for clip in window.clips if clip.gradients), None)
    return bool(before and not near(_size(before.gradients or {}) / before.scale, _size(window.step.gradients)))


def _counted(losses: Iterable[LossReading]) -> float:
    """How many times the mean over the samples is in these losses."""
    total = 0.0
    for loss in losses:
        term = loss.leading
        total += term.gradient * (1 if term.mean else term.count * term.inside) if term else math.nan
    return total


def same_loss_alone(evidence: Evidence, change: Change) -> bool:
    """Whether the mean of the ranks' gradients is the one that one process gets from all their samples.

    It is not for a summed loss, or one that is divided by the world size. A script may make up for that afterwards.
    """
    readable = (uncompiled(evidence) or evidence).steps
    windows = readable[min(change.number, len(readable)) - 1] if readable else change.step.windows
    losses = [backward.loss for window in windows for backward in window.micro_batches]
    if not change.compared or not losses or any(window.dropped for window in windows):
        return False
    counted = _counted(losses) / len(windows)
    averaged = near(counted, 1) or all(loss.leading and loss.leading.mean for loss in losses)
    return averaged and not change.step.fit.weighs_ranks and near(counted, _counted(change.compared.alone.losses))
