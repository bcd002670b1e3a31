"""A learning-rate schedule that advances once for each process.

accelerate does that on purpose, and it is right for a schedule that was sized for it. So the fault is a schedule
that runs out while training goes on, or one that counts epochs.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ...catalogue.entries.training_loop import scheduler_steps_per_process
from ...core.events.data import PassBegan
from ...core.events.updates import SchedulerStepped
from ...core.trace import Trace
from ..evidence import Evidence
from ..finding import Finding, Limit
from ..rule import Found, Needs, RuleGroup, rule

# A schedule that was rounded down may end an update early, or in the last quarter of a short run.
_FEWEST_UPDATES_LEFT = 2
_LEAST_SHARE_LEFT = 1 / 4

# The calls of one scheduler, by the number of optimizer steps before them.
_Bursts = Mapping[int, Sequence[SchedulerStepped]]


def _schedulers(trace: Trace) -> list[_Bursts]:
    found: dict[int, dict[int, list[SchedulerStepped]]] = defaultdict(lambda: defaultdict(list))
    for moment in trace.moments:
        # Before the first update, a script that resumes winds its schedule forward.
        if isinstance(moment.event, SchedulerStepped) and moment.step:
            found[moment.event.scheduler][moment.step].append(moment.event)
    return list(found.values())


def _updates_an_epoch(evidence: Evidence) -> int:
    """0 if that is not known."""
    backwards = evidence.steps[0][0].micro_batches
    for began in evidence.of(PassBegan):
        if backwards and began.loader == backwards[0].feed.loader:
            return math.ceil((began.length or 0) / len(backwards))
    return 0


def _end(bursts: _Bursts) -> int:
    """0 if that is not known."""
    for call in itertools.chain.from_iterable(bursts.values()):
        if call.end:
            return call.end
    return 0


def _why_too_fast(evidence: Evidence, bursts: _Bursts) -> str:
    """The empty string if the steps that were watched do not show it."""
    world, epoch, end = evidence.world, _updates_an_epoch(evidence), _end(bursts)
    optimizers = len({window.step.optimizer for window in evidence.on_rank(0)})
    by_epoch = epoch > 1 and all(step % (epoch * optimizers) == 0 for step in bursts)
    if by_epoch and min(bursts) < len(evidence.steps) and (not end or end % world):
        return "each epoch, so it runs through its epochs too fast"
    if not end:
        return ""
    taken = len(evidence.steps) // optimizers
    for step, burst in bursts.items():
        spent = step // optimizers
        if burst[-1].position >= end and taken - spent >= max(_FEWEST_UPDATES_LEFT, _LEAST_SHARE_LEFT * taken):
            return f"at a time, so its {end} steps are used up after {spent} updates of {taken} or more"
    if epoch > world and end % epoch == 0 and not evidence.job.finished:
        # Sized for the processes, it would span whole epochs of the unsharded loader, which may be a little shorter.
        sized = any(end % (world * epoch - short) == 0 for short in range(world + 1))
        if not sized:
            return f"each update, but its {end} steps are {end // epoch} epochs of one rank's updates"
    return ""


@rule(RuleGroup.SCHEDULE, Needs.STEPS_OF_EVERY_RANK)
def schedule_per_process(evidence: Evidence) -> Iterator[Found]:
    for bursts in _schedulers(evidence.traces[0]):
        if any(len(burst) % evidence.world for burst in bursts.values()):
            continue
        step, burst = next(iter(bursts.items()))
        why = _why_too_fast(evidence, bursts)
        if why:
            summary = f"the learning rate differs from one process from optimizer step {step + 1}"
            detail = f"advances the schedule {len(burst)} times {why}"
            yield Finding(scheduler_steps_per_process.BUG, summary, detail, burst[0].location, step + 1)
        elif not evidence.job.finished:
            pace = f"it advances {len(burst)} steps at a time"
            if burst[-1].end:
                pace += f", and ends at optimizer step {math.ceil(burst[-1].end / len(burst))}"
            yield Limit(f"whether the learning-rate schedule lasts as long as training: {pace}")
