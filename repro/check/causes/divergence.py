"""Why copies hold different gradients or weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...catalogue.entries.ddp import static_graph_manual_unsynced
from ...catalogue.entries.fsdp import shard_local_scale
from ...catalogue.entries.join import join_optimizer_state
from ...catalogue.entries.pipelines import pipeline_replicate_unsynced, zero_bubble_ddp_unsynced
from ...catalogue.entries.precision import not_finite
from ...catalogue.entries.sync import (
    backward_inside_forward,
    forward_bypasses_ddp,
    gradients_without_backward,
    last_backward_unsynced,
    lightning_plain_backward,
    parameters_outside_ddp,
    rank_local_learning_rate,
    rank_local_update,
    second_backward_unsynced,
    unfrozen_after_wrap,
    weights_differ_at_start,
)
from ...core.events.backward import BackwardRan, Caller, Expecting, WrapperState
from ...core.events.model import OutsiderCalled, Unfrozen, WeightsLoaded, Wrapped
from ...core.events.updates import SchedulerStepped
from ...core.trace import Stored, Trace
from ..evidence import Evidence, agree_on
from ..measurements.agreement import Apart, Divergence, by_label
from ..measurements.replicas import replicas, weights_before
from ..wholes import copies_of
from ..windows import Window, Windows
from . import ddp_options, sharding
from .cause import Cause
from .unused import unused_parameter_bug
from .wrong_mean import CLIP_BY_THE_WHOLE_NORM

_SYNC_BY_HAND = (
    "Nothing syncs these gradients. All-reduce them before the step: average them over the data-parallel replicas, and "
    "sum them over ranks that each compute a part of them, as under tensor or pipeline parallelism."
)
_INITIALISE = (
    "Initialise or load every parameter before training. After to_empty(), or a load with strict=False, those that "
    "were left out hold whatever was in memory."
)


def of(evidence: Evidence, found: Divergence) -> Cause:
    windows, name, first = found.windows, found.worst, found.windows[0]
    before = [weights_before(evidence, window) for window in windows]
    if found.how is Apart.NOT_FINITE:
        unset = tuple(each for each, held in before[0].items() if not held.finite and each in first.began.trainable)
        if first.number == 1 and unset:
            detail = "is given weights that are not finite before the first step"
            return Cause(not_finite.BUG, detail, first.began.built, _INITIALISE, unset)
        return Cause(not_finite.BUG, "gives NaN or infinity", first.last.loss_location if first.last else None)
    if found.how is Apart.IN_GRADIENTS:
        return why_gradients(evidence, windows, name)
    if found.how is Apart.IN_WEIGHTS and not _agree_on(evidence, name, windows, before):
        return _why_weights_before(evidence, first, name)
    scales = found.how is Apart.IN_LOSS_SCALE
    if first.joins and evidence.after_join:
        missed = "GradScaler" if scales else "optimizer and scheduler"
        detail = f"lets a rank miss steps of its {missed}, and then copies only the weights"
        return Cause(join_optimizer_state.BUG, detail, evidence.after_join[0].left.location)
    if scales:
        return Cause(rank_local_update.BUG, "steps with a GradScaler whose state differs by rank", first.began.location)
    if len({window.step.learning_rates for window in windows}) > 1:
        return different_rates(evidence, windows)
    return Cause(rank_local_update.BUG, "makes different updates from the same gradients", first.began.location)


def changed_after_a_step(evidence: Evidence, used_at: str | None) -> Cause:
    loads = evidence.of(WeightsLoaded)[len(evidence.of(WeightsLoaded, before=1)) :]
    advice = "Change the weights alike on every rank: load the same checkpoint, or broadcast them afterwards."
    if loads:
        return Cause(rank_local_update.BUG, "loads weights", loads[-1].location, advice)
    detail = "uses weights that were changed after the step, and not alike on all ranks"
    return Cause(rank_local_update.BUG, detail if used_at else "", used_at, advice)


def _agree_on(evidence: Evidence, name: str, windows: Windows, tensors: Sequence[Mapping[str, Stored]]) -> bool:
    """Whether these ranks' copies of the first one's parameter were the same, whatever they call it."""
    label = replicas(evidence).label(windows[0].position, name)
    labelled = [by_label(evidence, window.position, held) for window, held in zip(windows, tensors)]
    return len(labelled) == len(windows) and all(label in held for held in labelled) and agree_on(label, labelled)


def _wraps_of(name: str, evidence: Evidence, before: int | None = None) -> list[Wrapped]:
    return [wrap for wrap in evidence.of(Wrapped, before) if name in wrap.parameters]


def why_gradients(evidence: Evidence, windows: Windows, name: str) -> Cause:
    first = windows[0]
    wraps = _wraps_of(name, evidence, before=first.number)
    known = sharding.fault_of_fsdp2(evidence, windows) or ddp_options.unused_layers_unsynced(evidence, windows, name)
    if known:
        return known
    if name in copies_of(evidence.traces[first.position]):
        detail = "steps on gradients that differ between the copies of the sharded model"
        return Cause(rank_local_update.BUG, detail, first.began.location)
    if wraps and name in wraps[-1].ignored:
        detail = "builds DDP, which was told to ignore them, so they are never averaged"
        return Cause(parameters_outside_ddp.BUG, detail, wraps[-1].location, _SYNC_BY_HAND)
    if not wraps and _agree_on(evidence, name, windows, [w.clips[0].gradients or {} for w in windows if w.clips]):
        return Cause(
            shard_local_scale.BUG,
            "clips by the norm of what this rank holds",
            first.clips[0].location,
            CLIP_BY_THE_WHOLE_NORM,
        )
    if not wraps and _agree_on(evidence, name, windows, [w.last.after for w in windows if w.last]):
        detail = "steps on gradients that were changed after the backward, differently on each rank"
        return Cause(rank_local_update.BUG, detail, first.began.location)
    if not wraps:
        sharded = replicas(evidence).split or first.began.pieces or copies_of(evidence.traces[first.position])
        holder = "wrapper syncs, so they are never averaged" if sharded else "DDP wrapper holds"
        detail = f"gives the optimizer parameters that no {holder}"
        return Cause(parameters_outside_ddp.BUG, detail, first.began.built, _SYNC_BY_HAND if sharded else "")
    if name not in wraps[-1].trainable:
        thaws = evidence.of(Unfrozen, before=first.number)
        if thaws:
            return Cause(unfrozen_after_wrap.BUG, "unfreezes them after DDP was built", thaws[-1].location)
        return Cause(unfrozen_after_wrap.BUG, "builds DDP while they are frozen", wraps[-1].location)
    if not any(window.sources.get(name) for window in windows):
        detail = "steps on gradients that no backward() has put there"
        bug = zero_bubble_ddp_unsynced.BUG if replicas(evidence).pipeline else gradients_without_backward.BUG
        return Cause(bug, detail, first.began.location)
    lasts = [window.last for window in windows if window.last]
    if len(lasts) == len(windows) and agree_on(name, (last.after for last in lasts)):
        clip = first.clips[-1].location if first.clips else None
        detail = "steps on gradients that were changed after the sync, differently on each rank"
        return Cause(rank_local_update.BUG, detail, clip or first.began.location)
    return _why_no_sync(evidence, windows, lasts, wraps[-1], name)


def _why_no_sync(evidence: Evidence, windows: Windows, lasts: Sequence[BackwardRan], wrap: Wrapped, name: str) -> Cause:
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
        # replicate() hides a wrapper that is neither called nor gone round: it works through the module's hooks.
        if replicas(evidence).pipeline and not (state.forward or state.bypass):
            detail = "runs several backwards in a row on a stage under replicate()"
            return Cause(pipeline_replicate_unsynced.BUG, detail, backward.location)
        cause = _why_passed_over(backward, state)
        if cause:
            return cause
    step_line = windows[0].began.location
    if len({last.number for last in lasts}) > 1:
        return Cause(rank_local_update.BUG, "is reached after a different number of backwards on each rank", step_line)
    if suspects and any(set(wrap.trainable) - set(last.own) for last in lasts):
        backward, state = suspects[0]
        if not wrap.find_unused:
            detail = "does not reach every parameter, so DDP never sends the rest"
            return Cause(unused_parameter_bug(evidence), detail, backward.location)
        detail = "uses them outside the wrapper's forward, where DDP's search for unused parameters cannot see"
        return Cause(forward_bypasses_ddp.BUG, detail, state.bypass or backward.location)
    return Cause(rank_local_update.BUG, "steps on gradients that DDP did not make equal", step_line)


def _why_passed_over(backward: BackwardRan, state: WrapperState) -> Cause | None:
    """Why DDP did not sync this backward, if the wrapper's state says."""
    line = backward.location
    if state.inside and Caller.LIGHTNING_MANUAL_BACKWARD not in backward.callers:
        if Caller.LIGHTNING_TRAINING_STEP in backward.callers:
            return Cause(lightning_plain_backward.BUG, "calls backward() itself, so DDP never syncs", line)
        return Cause(backward_inside_forward.BUG, "runs before DDP's forward has prepared the sync", line)
    if state.expecting is Expecting.NO_SYNC:
        return Cause(last_backward_unsynced.BUG, "runs the step's last micro-batch under no_sync", state.forward)
    if state.expecting is Expecting.NOTHING or (state.expecting is Expecting.SPENT and state.bypass):
        detail = "calls the model without its DDP wrapper, so DDP never syncs"
        return Cause(forward_bypasses_ddp.BUG, detail, state.bypass or line)
    if state.expecting is Expecting.SPENT:
        detail = "is a second backward for one forward, and DDP syncs only the first"
        return Cause(second_backward_unsynced.BUG, detail, line)
    if state.inside and state.static_graph:
        return Cause(static_graph_manual_unsynced.BUG, "never starts DDP's first all-reduce", line)
    return None


def _why_weights_before(evidence: Evidence, first: Window, name: str) -> Cause:
    """They differed already when the step began."""
    if any(name in weights_before(evidence, window) for window in evidence.windows if window.number < first.number):
        detail = "finds weights that were changed since the last step, and not alike on all ranks"
        return Cause(rank_local_update.BUG, detail, first.began.location)
    bug, wraps = weights_differ_at_start.BUG, _wraps_of(name, evidence)
    if not wraps:
        detail = "uses weights that no broadcast has made equal"
        for call in evidence.of(OutsiderCalled):
            if name in call.parameters:
                return Cause(bug, detail, call.location)
        return Cause(bug, detail, first.began.built)
    for trace in evidence.traces:
        load = _load_after_broadcast(trace, before=first.number)
        if load:
            return Cause(bug, "loads weights after DDP's broadcast", load.location)
    return Cause(bug, "makes them equal, but they are changed after it", wraps[-1].location)


def _load_after_broadcast(trace: Trace, before: int) -> WeightsLoaded | None:
    for moment in reversed(trace.moments):
        if moment.step < before and isinstance(moment.event, (Wrapped, WeightsLoaded)):
            return moment.event if isinstance(moment.event, WeightsLoaded) else None
    return None


def different_rates(evidence: Evidence, windows: Windows) -> Cause:
    first, rates = windows[0], [window.step.learning_rates for window in windows]
    calls = evidence.of(SchedulerStepped, before=first.number)
    differing = next((group for group in zip(*rates) if len(set(group)) > 1), ())
    shown = " and ".join(dict.fromkeys(f"{rate:.3g}" for rate in differing))
    detail = f"leaves the ranks with different learning rates ({shown})"
    return Cause(rank_local_learning_rate.BUG, detail, calls[-1].location if calls else first.began.built)
