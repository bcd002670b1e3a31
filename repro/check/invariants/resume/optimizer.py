"""The weights, the optimizer's state, the schedule and the loss scale: all that is read off the optimizer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from ....catalogue.entries.resume import (
    resume_loses_loss_scale,
    resume_loses_optimizer,
    resume_loses_schedule,
    resume_loses_weights,
)
from ....core.events.resume import OptimizerState, Schedule
from ....core.text import some
from ...finding import Finding, Verified
from ...rule import Found
from . import distances
from .distances import RESTORED, Difference
from .steps import Checkpoint, RankRuns

_SCHEDULED = ("lr ", "momentum ", "betas[0] ", "weight_decay ")  # the settings that schedules change


def weights_difference(expected: OptimizerState, found: OptimizerState) -> Difference:
    names = distances.renamed(expected.weights, found.weights)
    return distances.compare(expected.weights, {names[name]: tensor for name, tensor in found.weights.items()})


def state_difference(expected: OptimizerState, found: OptimizerState) -> Difference:
    names, state = distances.renamed(expected.weights, found.weights), {}
    for name, tensor in found.state.items():
        weight, _, key = name.rpartition(": ")
        state[f"{names[weight]}: {key}"] = tensor
    return distances.compare(expected.state, state)


def _differing(expected: Mapping[str, float], found: Mapping[str, float]) -> list[str]:
    shared = [name for name in expected if name in found and not math.isnan(expected[name])]
    return [name for name in shared if not math.isclose(expected[name], found[name], rel_tol=RESTORED)]


def _instead(name: str, expected: Mapping[str, float], found: Mapping[str, float]) -> str:
    return f"{name} is {found[name]:.8g} where it should be {expected[name]:.8g}"


def weights_and_state(
    checkpoint: Checkpoint, expected: OptimizerState, found: OptimizerState, step: int, rank: int
) -> Iterator[Found]:
    weights, state = weights_difference(expected, found), state_difference(expected, found)
    if weights:
        summary = (
            f"after the resume, {len(weights.names)} of the {len(expected.weights)} trained weights of rank {rank} "
            f"are not those that were trained (relative difference {weights.error:.2g})"
        )
        yield checkpoint.lost(resume_loses_weights.BUG, summary, step, weights.names)
    else:
        yield Verified("the resume brings back the trained weights", weights.error, RESTORED)
    settings = [name for name in _differing(expected.settings, found.settings) if not name.startswith(_SCHEDULED)]
    if state:
        keys = some(list(dict.fromkeys(name.rpartition(": ")[2] for name in state.names)), 3)
        how = f"differs in {keys}" if found.state else f"is empty, where it had {keys}"
        names = list(dict.fromkeys(name.rpartition(": ")[0] for name in state.names))
        summary = f"after the resume, the optimizer's state on rank {rank} {how}"
        yield checkpoint.lost(resume_loses_optimizer.BUG, summary, step, names)
    elif settings:
        summary = f"after the resume, the optimizer's {_instead(settings[0], expected.settings, found.settings)}"
        yield checkpoint.lost(resume_loses_optimizer.BUG, summary, step)
    elif expected.state:
        yield Verified("the resume brings back the optimizer's state", state.error, RESTORED)


def _later_rates(checkpoint: Checkpoint, expected: Schedule, found: Schedule, step: int) -> Iterator[Finding]:
    """A scheduler that starts again at 0 may be sound, if it was built for the steps that remain. Its rates tell."""
    differing = _differing(expected.numbers, found.numbers)
    state = f"{found.kind}'s {_instead(differing[0], expected.numbers, found.numbers)}" if differing else ""
    rates = list(zip(expected.forecast, found.forecast))
    steps_apart = [index for index, pair in enumerate(rates, 1) if not math.isclose(*pair, rel_tol=RESTORED)]
    if steps_apart:
        why = state or f"{found.kind} follows another curve"
        summary = (
            f"the resume loses the schedule: {why}, so the learning rates differ after {steps_apart[0]} of its steps"
        )
        yield checkpoint.lost(resume_loses_schedule.BUG, summary, step)
    elif state and len(set(rates)) < 2:  # nothing has shown whether the state matters
        summary = f"the resume loses the schedule: {state}"
        yield checkpoint.lost(resume_loses_schedule.BUG, summary, step, warning=bool(rates))


def _with_a_forecast(schedule: Schedule, ranks: Sequence[RankRuns]) -> Schedule:
    """In the first launch, only a rank that has saved makes one."""
    others = [each for runs in ranks for step in runs.unbroken for each in step.state.optimizer.schedules]
    alike = (each for each in others if (each.kind, each.numbers) == (schedule.kind, schedule.numbers))
    return schedule if schedule.forecast else next((each for each in alike if each.forecast), schedule)


def schedule(checkpoint: Checkpoint, runs: RankRuns, ranks: Sequence[RankRuns]) -> Iterator[Found]:
    rates = set()
    for unbroken, resumed in runs.pairs:
        expected, found = unbroken.state.optimizer.settings, resumed.state.optimizer.settings
        rates.add(tuple(value for name, value in expected.items() if name.startswith(_SCHEDULED)))
        for name in _differing(expected, found):
            if name.startswith(_SCHEDULED):
                summary = f"the resume loses the schedule: at step {unbroken.number}, {_instead(name, expected, found)}"
                yield checkpoint.lost(resume_loses_schedule.BUG, summary, unbroken.number)
                return
    for unbroken, resumed in runs.first_of_each_optimizer:
        for then, now in zip(unbroken.state.optimizer.schedules, resumed.state.optimizer.schedules):
            # For a scheduler of the script's own, rates that have changed and agreed are all the evidence there is.
            has_shown_itself = len(rates) > len(runs.first_of_each_optimizer) and "Plateau" not in now.kind
            if now.forecast or not has_shown_itself:
                yield from _later_rates(checkpoint, _with_a_forecast(then, ranks), now, unbroken.number)
    yield Verified("the learning rates after the resume are those of the unbroken run")


def loss_scale(checkpoint: Checkpoint, runs: RankRuns) -> Iterator[Found]:
    unbroken, resumed = runs.pairs[0]
    expected, found = unbroken.state.loss_scale, resumed.state.loss_scale
    if differing := _differing(expected, found):
        summary = f"the resume loses the loss scale: the scaler's {_instead(differing[0], expected, found)}"
        yield checkpoint.lost(resume_loses_loss_scale.BUG, summary, unbroken.number)
    elif expected:
        yield Verified("the resume brings back the loss scale")
