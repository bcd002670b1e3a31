"""A learning-rate schedule that advances once for each process.

accelerate does that on purpose, and it is right for a schedule that was sized for it. So the fault is a schedule
that runs out while training goes on, or one that counts epochs.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from .evidence import Evidence
from .finding import Ledger


def _steps_an_epoch(evidence: Evidence) -> int | None:
    backwards = evidence.steps[0][0].micro_batches
    lengths = [d["length"] for _, d in evidence.events("pass") if backwards and d["loader"] == backwards[0].loader]
    return math.ceil(lengths[0] / len(backwards)) if lengths and lengths[0] else None


def _why_too_fast(evidence: Evidence, calls: Mapping[int, list[Mapping[str, Any]]], finished: bool) -> str | None:
    """``None`` if the steps that were watched cannot tell."""
    world, taken, epoch = evidence.world, len(evidence.steps), _steps_an_epoch(evidence)
    end = next((call["end"] for burst in calls.values() for call in burst if call["end"]), None)
    optimizers = len({same[0].step.optimizer for same in evidence.steps})
    taken //= optimizers
    by_epoch = epoch and epoch > 1 and all(step % (epoch * optimizers) == 0 for step in calls)
    if by_epoch and min(calls) < len(evidence.steps) and (not end or end % world):
        return "each epoch, so it runs through its epochs too fast"
    if end:
        spent = min((step for step, burst in calls.items() if burst[-1]["position"] >= end), default=None)
        if spent is not None and taken - spent // optimizers >= max(2, taken / 4):
            return f"at a time, so its {end} steps are used up after {spent // optimizers} updates of {taken} or more"
    if end and epoch and epoch > world and end % epoch == 0 and not finished:
        # Sized for the processes, it would span whole epochs of the unsharded loader, which may be a little shorter.
        sized = any(end % (world * epoch - short) == 0 for short in range(world + 1))
        if not sized:
            return f"each update, but its {end} steps are {end // epoch} epochs of one rank's updates"
    return "" if finished else None


def compare(evidence: Evidence, finished: bool, ledger: Ledger) -> None:
    schedulers: dict[int, dict[int, list[Mapping[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for event in evidence.traces[0].of_kind("schedule"):
        if event.step:  # before the first update, a script that resumes winds its schedule forward
            schedulers[event.values["scheduler"]][event.step].append(event.values)
    for calls in schedulers.values():
        step, burst = next(iter(calls.items()))
        if any(len(each) % evidence.world for each in calls.values()):
            continue
        why = _why_too_fast(evidence, calls, finished)
        if why:
            summary = f"the learning rate differs from one process from optimizer step {step + 1}"
            detail = f"advances the schedule {len(burst)} times {why}"
            ledger.mismatch("scheduler-steps-per-process", summary, detail, burst[0]["location"], step + 1)
        elif why is None:
            pace = f"it advances {len(burst)} steps at a time"
            end = f", and ends at optimizer step {math.ceil(burst[-1]['end'] / len(burst))}" if burst[-1]["end"] else ""
            ledger.limits.append(f"whether the learning-rate schedule lasts as long as training: {pace}{end}")
