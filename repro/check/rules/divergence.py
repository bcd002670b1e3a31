"""Ranks that hold different gradients or weights, and why."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...catalogue import Bug
from ...catalogue.entries import (
    backward_inside_forward,
    buffers_differ_at_start,
    forward_bypasses_ddp,
    gradients_without_backward,
    last_backward_unsynced,
    lightning_plain_backward,
    not_finite,
    parameters_outside_ddp,
    rank_local_buffer,
    rank_local_learning_rate,
    rank_local_update,
    second_backward_unsynced,
    static_graph_manual_unsynced,
    unfrozen_after_wrap,
    weights_differ_at_start,
)
from ...core import parity
from ...core.events.backward import BackwardRan, Caller, Expecting, WrapperState
from ...core.events.model import (
    BufferInLoss,
    BuffersChanged,
    BuffersHeld,
    CommHookRegistered,
    OutsiderCalled,
    Unfrozen,
    WeightsLoaded,
    Wrapped,
)
from ...core.events.updates import SchedulerStepped
from ...core.text import some
from ...core.trace import Trace
from ..causes.unused import unused_parameter_bug
from ..derived.agreement import Apart, Parting, agreement, parted
from ..evidence import Evidence, agree_on
from ..finding import Doubt, Finding, Gap, Verified
from ..rule import Found, Needs, Topic, rule
from ..wholes import copies_of
from ..windows import Window, Windows


@dataclass(frozen=True)
class _Cause:
    """``detail`` is what the line at ``location`` does."""

    bug: Bug
    detail: str
    location: str | None

    def behind(self, parting: Parting, summary: str = "") -> Finding:
        seen = parting.difference
        return Finding(
            self.bug, summary or parity.describe(seen), self.detail, self.location, seen.step, seen.parameters
        )


@rule(Topic.AGREEMENT)
def ranks_compared(evidence: Evidence) -> Iterator[Found]:
    agreed = agreement(evidence)
    yield from agreed.measures
    if agreed.measures and not agreed.parting and len(evidence.traces) > 1:
        yield Verified.by("the ranks hold the same gradients and weights, at every step", agreed.measures)


@rule(Topic.AGREEMENT)
def training_not_finite(evidence: Evidence) -> Iterator[Found]:
    parting = parted(evidence, Apart.NOT_FINITE)
    if parting:
        last = parting.windows[0].last
        cause = _Cause(not_finite.BUG, "gives NaN or infinity", last.loss_location if last else None)
        yield cause.behind(parting, f"training is not finite from optimizer step {parting.difference.step}")


@rule(Topic.AGREEMENT)
def local_sgd(evidence: Evidence) -> Iterator[Found]:
    parting = parted(evidence, Apart.FOR_A_WHILE)
    if parting:
        yield Gap(
            f"{parity.describe(parting.difference)}, but their weights are made equal again, as in local SGD",
            Doubt.LOCAL_SGD,
        )


@rule(Topic.AGREEMENT)
def gradients_differ(evidence: Evidence) -> Iterator[Found]:
    parting = parted(evidence, Apart.IN_GRADIENTS)
    if not parting:
        return
    cause = _why_gradients(evidence, parting.windows, parting.worst)
    if cause.bug is rank_local_update.BUG and evidence.of(CommHookRegistered):
        yield Gap(
            f"{parity.describe(parting.difference)}, which the script's communication hook may intend",
            Doubt.HOOK_LEAVES_RANKS_APART,
        )
    else:
        yield cause.behind(parting)


@rule(Topic.AGREEMENT)
def weights_differ(evidence: Evidence) -> Iterator[Found]:
    parting = parted(evidence, Apart.IN_WEIGHTS)
    if not parting:
        return
    if agree_on(parting.worst, (window.step.before for window in parting.windows)):
        yield _why_updates(evidence, parting.windows).behind(parting)
    else:
        yield _why_weights_before(evidence, parting.windows[0], parting.worst).behind(parting)


@rule(Topic.AGREEMENT, Needs.STEPS_OF_EVERY_RANK)
def local_buffers_in_loss(evidence: Evidence) -> Iterator[Found]:
    """Only a warning: a queue of a rank's own negatives looks like a codebook that misses the others' samples."""
    in_loss = sorted({seen.name for seen in evidence.of(BufferInLoss)})
    apart = []
    for same in zip(*(trace.of(BuffersChanged) for trace in evidence.traces)):
        for name in in_loss:
            if name not in apart and not agree_on(name, (seen.changed for seen in same)):
                apart.append(name)
    if apart:
        summary = f"the loss depends on buffers that each rank updates from its own samples ({some(apart)})"
        line = evidence.steps[0][0].last.feed.location if evidence.steps[0][0].last else None
        yield Finding(
            rank_local_buffer.BUG, summary, "runs the model that holds them", line, 1, tuple(apart), warning=True
        )


@rule(Topic.AGREEMENT, Needs.STEPS_OF_EVERY_RANK)
def constant_buffers_differ(evidence: Evidence) -> Iterator[Found]:
    """Integers are only a warning, since they may be a rank's own labels or offsets."""
    held = [seen for trace in evidence.traces for seen in trace.of(BuffersHeld)]
    if len(held) < evidence.world or len(evidence.steps) < 2:  # one step cannot show that they are constant
        return
    changing = {name for seen in evidence.of(BuffersChanged) for name in seen.changed}
    for warning, by_rank in ((False, [seen.floats for seen in held]), (True, [seen.integers for seen in held])):
        apart = []
        for name in by_rank[0]:
            digests = {buffers[name].digest for buffers in by_rank if name in buffers}
            same_size = len({seen.sizes.get(name) for seen in held}) == 1  # a cache grows with a rank's own inputs
            if same_size and name not in changing and len(digests) > 1 and not agree_on(name, by_rank):
                apart.append(name)
        if apart:
            summary = f"ranks hold different values in buffers that training does not change ({some(apart)})"
            line = evidence.steps[0][0].last.feed.location if evidence.steps[0][0].last else None
            detail = "runs the model that holds them"
            yield Finding(buffers_differ_at_start.BUG, summary, detail, line, 1, tuple(apart), warning=warning)


def _wraps_of(name: str, evidence: Evidence, before: int | None = None) -> list[Wrapped]:
    return [wrap for wrap in evidence.of(Wrapped, before) if name in wrap.parameters]


def _why_gradients(evidence: Evidence, windows: Windows, name: str) -> _Cause:
    first = windows[0]
    wraps = _wraps_of(name, evidence, before=first.number)
    if name in copies_of(evidence.traces[0]):
        detail = "steps on gradients that differ between the copies of the sharded model"
        return _Cause(rank_local_update.BUG, detail, first.began.location)
    if not wraps:
        detail = "gives the optimizer parameters that no DDP wrapper holds"
        return _Cause(parameters_outside_ddp.BUG, detail, first.began.built)
    if name not in wraps[-1].trainable:
        thaws = evidence.of(Unfrozen, before=first.number)
        if thaws:
            return _Cause(unfrozen_after_wrap.BUG, "unfreezes them after DDP was built", thaws[-1].location)
        return _Cause(unfrozen_after_wrap.BUG, "builds DDP while they are frozen", wraps[-1].location)
    if not any(window.sources.get(name) for window in windows):
        detail = "steps on gradients that no backward() has put there"
        return _Cause(gradients_without_backward.BUG, detail, first.began.location)
    lasts = [window.last for window in windows if window.last]
    if len(lasts) == len(windows) and agree_on(name, (last.after for last in lasts)):
        clip = first.clips[-1].location if first.clips else None
        detail = "steps on gradients that were changed after the sync, differently on each rank"
        return _Cause(rank_local_update.BUG, detail, clip or first.began.location)
    return _why_no_sync(evidence, windows, lasts, wraps[-1], name)


def _why_no_sync(
    evidence: Evidence, windows: Windows, lasts: Sequence[BackwardRan], wrap: Wrapped, name: str
) -> _Cause:
    # The backward at fault is the last that reached the wrapper, and need not have reached this parameter.
    suspects = []
    for last in lasts:
        if wrap.wrapper in last.wrappers:
            suspects.append((last, last.wrappers[wrap.wrapper]))
    for window in windows:
        for backward in window.sources.get(name, ())[-1:]:
            for state in backward.wrappers.values():
                suspects.append((backward, state))
    for backward, state in suspects:
        cause = _why_passed_over(backward, state)
        if cause:
            return cause
    step_line = windows[0].began.location
    if len({last.number for last in lasts}) > 1:
        return _Cause(rank_local_update.BUG, "is reached after a different number of backwards on each rank", step_line)
    if suspects and any(set(wrap.trainable) - set(last.own) for last in lasts):
        backward, state = suspects[0]
        if not wrap.find_unused:
            detail = "does not reach every parameter, so DDP never sends the rest"
            return _Cause(unused_parameter_bug(evidence), detail, backward.location)
        detail = "uses them outside the wrapper's forward, where DDP's search for unused parameters cannot see"
        return _Cause(forward_bypasses_ddp.BUG, detail, state.bypass or backward.location)
    return _Cause(rank_local_update.BUG, "steps on gradients that DDP did not make equal", step_line)


def _why_passed_over(backward: BackwardRan, state: WrapperState) -> _Cause | None:
    """Why DDP did not sync this backward, if the wrapper's state says."""
    line = backward.location
    if state.inside and Caller.LIGHTNING_MANUAL_BACKWARD not in backward.callers:
        if Caller.LIGHTNING_TRAINING_STEP in backward.callers:
            return _Cause(lightning_plain_backward.BUG, "calls backward() itself, so DDP never syncs", line)
        return _Cause(backward_inside_forward.BUG, "runs before DDP's forward has prepared the sync", line)
    if state.expecting is Expecting.NO_SYNC:
        return _Cause(last_backward_unsynced.BUG, "runs the step's last micro-batch under no_sync", state.forward)
    if state.expecting is Expecting.NOTHING or (state.expecting is Expecting.SPENT and state.bypass):
        detail = "calls the model without its DDP wrapper, so DDP never syncs"
        return _Cause(forward_bypasses_ddp.BUG, detail, state.bypass or line)
    if state.expecting is Expecting.SPENT:
        detail = "is a second backward for one forward, and DDP syncs only the first"
        return _Cause(second_backward_unsynced.BUG, detail, line)
    if state.inside and state.static_graph:
        return _Cause(static_graph_manual_unsynced.BUG, "never starts DDP's first all-reduce", line)
    return None


def _why_weights_before(evidence: Evidence, first: Window, name: str) -> _Cause:
    """They differed already when the step began."""
    for window in evidence.windows:
        if window.number < first.number and name in window.step.gradients:
            detail = "finds weights that one rank has changed since the last step"
            return _Cause(rank_local_update.BUG, detail, first.began.location)
    bug, wraps = weights_differ_at_start.BUG, _wraps_of(name, evidence)
    if not wraps:
        detail = "uses weights that no broadcast has made equal"
        for call in evidence.of(OutsiderCalled):
            if name in call.parameters:
                return _Cause(bug, detail, call.location)
        return _Cause(bug, detail, first.began.built)
    for trace in evidence.traces:
        load = _load_after_broadcast(trace, before=first.number)
        if load:
            return _Cause(bug, "loads weights after DDP's broadcast", load.location)
    return _Cause(bug, "makes them equal, but they are changed after it", wraps[-1].location)


def _load_after_broadcast(trace: Trace, before: int) -> WeightsLoaded | None:
    for moment in reversed(trace.moments):
        if moment.step < before and isinstance(moment.event, (Wrapped, WeightsLoaded)):
            return moment.event if isinstance(moment.event, WeightsLoaded) else None
    return None


def _why_updates(evidence: Evidence, windows: Windows) -> _Cause:
    first, rates = windows[0], [window.step.learning_rates for window in windows]
    if len(set(rates)) == 1:
        return _Cause(rank_local_update.BUG, "makes different updates from the same gradients", first.began.location)
    calls = evidence.of(SchedulerStepped, before=first.number)
    shown = " and ".join(dict.fromkeys(f"{rate[0]:.3g}" for rate in rates))
    detail = f"leaves the ranks with different learning rates ({shown})"
    return _Cause(rank_local_learning_rate.BUG, detail, calls[-1].location if calls else first.began.built)
