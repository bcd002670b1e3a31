"""Whether the ranks hold the same gradients and weights, and if not, why."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from .. import parity
from ..outcome import Comparison, Measure
from ..text import some
from ..trace import Step, Stored, Trace
from .evidence import Backward, Evidence, Window
from .finding import Ledger

_Cause = tuple[str, str, str | None]  # the bug, what the line does, and the line


def agree(tensors: Sequence[Mapping[str, Stored | None]]) -> bool:
    """Whether every rank holds these values."""
    return parity.compare_ranks([Trace((Step(held),)) for held in tensors])[0].holds


def exempt(evidence: Evidence) -> set[str]:
    """Parameters that DDP was told to leave alone, and constants such as a mask of -inf."""
    names = {name for _, wrap in evidence.events("wrap") for name in wrap["ignored"]}
    names |= evidence.private
    first = evidence.steps[0][0]
    return names | {name for name, held in first.step.before.items() if not held.finite and name not in first.trainable}


def _without(step: Step, names: set[str]) -> Step:
    def rest(held: Mapping[str, Any]) -> dict[str, Any]:
        return {name: tensor for name, tensor in held.items() if name not in names}

    return dataclasses.replace(step, gradients=rest(step.gradients), before=rest(step.before), after=rest(step.after))


def _averaged_later(steps: Sequence[Sequence[Step]], difference: Measure) -> bool:
    """Local SGD, or an optimizer that does the syncing: the weights move, and are the same again."""
    apart = False
    for same in steps[difference.step - 1 :]:
        if apart and agree([step.before for step in same]):
            return True
        together = agree([step.after for step in same])
        moved = any(same[0].after[name].digest != same[0].before[name].digest for name in difference.parameters)
        if together and (apart or moved):
            return True
        apart = not together
    return False


def unused_parameter_bug(evidence: Evidence) -> str:
    """Three bugs share the error: a static graph, optimizers or manual backwards that take turns, and the plain one."""
    backwards = [backward for _, backward in evidence.events("backward")]
    if any(state["static_graph"] for backward in backwards for state in backward["wrappers"].values()):
        return "static-graph-changed"
    wrapped = {name for _, wrap in evidence.events("wrap") for name in wrap["parameters"]}
    shared = len(evidence.events("wrap")) == len(evidence.traces) and any(b["optimizers"] > 1 for b in backwards)
    manual = [b for b in backwards if "lightning.manual_backward" in b["callers"]]
    stepped = any(trace.steps for trace in evidence.traces)
    several = wrapped and (shared or (manual and not stepped))
    return "multi-optimizer-unused-parameters" if several else "unused-parameters"


def _unsynced(backward: Backward, state: Mapping[str, Any]) -> _Cause | None:
    """Why DDP let this backward pass, if the wrapper's state says."""
    manual = "lightning.manual_backward" in backward.callers
    if state["inside"] and not manual and "lightning.training_step" in backward.callers:
        return "lightning-plain-backward", "calls backward() itself, so DDP never syncs", backward.location
    if state["inside"] and not manual:
        return "backward-inside-forward", "runs before DDP's forward has prepared the sync", backward.location
    if state["state"] == "no_sync":
        return "last-backward-unsynced", "runs the step's last micro-batch under no_sync", state["forward"]
    if state["state"] == "none" or (state["state"] == "spent" and state["bypass"]):
        detail = "calls the model without its DDP wrapper, so DDP never syncs"
        return "forward-bypasses-ddp", detail, state["bypass"] or backward.location
    if state["state"] == "spent":
        detail = "is a second backward for one forward, and DDP syncs only the first"
        return "second-backward-unsynced", detail, backward.location
    if state["inside"] and state["static_graph"]:
        return "static-graph-manual-unsynced", "never starts DDP's first all-reduce", backward.location
    return None


def _why_gradients(evidence: Evidence, windows: Sequence[Window], name: str) -> _Cause:
    first = windows[0]
    wraps = [wrap for at, wrap in evidence.events("wrap") if at < first.number and name in wrap["parameters"]]
    if not wraps:
        return "parameters-outside-ddp", "gives the optimizer parameters that no DDP wrapper holds", first.built
    wrap = wraps[-1]
    if name not in wrap["trainable"]:
        thaws = [thaw["location"] for at, thaw in evidence.events("unfreeze") if at < first.number]
        detail = "unfreezes them after DDP was built" if thaws else "builds DDP while they are frozen"
        return "unfrozen-after-wrap", detail, thaws[-1] if thaws else wrap["location"]
    if not any(window.sources.get(name) for window in windows):
        return "gradients-without-backward", "steps on gradients that no backward() has put there", first.location
    lasts = [window.last for window in windows if window.last]
    if len(lasts) == len(windows) and agree([{name: last.after.get(name)} for last in lasts]):
        clip = first.clips[-1].location if first.clips else None
        detail = "steps on gradients that were changed after the sync, differently on each rank"
        return "rank-local-update", detail, clip or first.location
    # The backward at fault is the last that reached the wrapper, and need not have reached this parameter.
    states = [(last, last.wrappers[key]) for last in lasts for key in last.wrappers if key == str(wrap["wrapper"])]
    for window in windows:
        for backward in window.sources.get(name, ())[-1:]:
            states += [(backward, state) for state in backward.wrappers.values()]
    for backward, state in states:
        cause = _unsynced(backward, state)
        if cause:
            return cause
    if len({last.number for last in lasts}) > 1:
        return "rank-local-update", "is reached after a different number of backwards on each rank", first.location
    if states and any(set(wrap["trainable"]) - set(last.own) for last in lasts):
        if not wrap["find_unused"]:
            bug = unused_parameter_bug(evidence)
            return bug, "does not reach every parameter, so DDP never sends the rest", states[0][0].location
        detail = "uses them outside the wrapper's forward, where DDP's search for unused parameters cannot see"
        return "forward-bypasses-ddp", detail, states[0][1]["bypass"] or states[0][0].location
    return "rank-local-update", "steps on gradients that DDP did not make equal", first.location


def _why_weights(evidence: Evidence, windows: Sequence[Window], name: str) -> _Cause:
    first = windows[0]
    if not agree([{name: window.step.before[name]} for window in windows]):
        if any(name in window.step.gradients for same in evidence.steps[: first.number - 1] for window in same):
            return "rank-local-update", "finds weights that one rank has changed since the last step", first.location
        wraps = [wrap for _, wrap in evidence.events("wrap") if name in wrap["parameters"]]
        if not wraps:
            calls = [call["location"] for _, call in evidence.events("outsider") if name in call["parameters"]]
            where = calls[0] if calls else first.built
            return "weights-differ-at-start", "uses weights that no broadcast has made equal", where
        for trace in evidence.traces:
            latest = [event for event in trace.events if event.kind in ("wrap", "load") and event.step < first.number]
            if latest[-1].kind == "load":
                return "weights-differ-at-start", "loads weights after DDP's broadcast", latest[-1].values["location"]
        return "weights-differ-at-start", "makes them equal, but they are changed after it", wraps[-1]["location"]
    rates = [window.step.learning_rates for window in windows]
    if len(set(rates)) > 1:
        steps = [call["location"] for at, call in evidence.events("schedule") if at < first.number]
        shown = " and ".join(dict.fromkeys(f"{rate[0]:.3g}" for rate in rates))
        detail = f"leaves the ranks with different learning rates ({shown})"
        return "rank-local-learning-rate", detail, steps[-1] if steps else first.built
    return "rank-local-update", "makes different updates from the same gradients", first.location


def compare_buffers(evidence: Evidence, ledger: Ledger) -> None:
    """No finding: a queue of a rank's own negatives looks just like a codebook that misses the others' samples."""
    in_loss = {seen["name"] for _, seen in evidence.events("buffer_in_loss")}
    apart: dict[str, None] = {}
    for same in zip(*(trace.of_kind("buffers") for trace in evidence.traces)):
        changed = [event.values["changed"] for event in same]
        apart |= {name: None for name in sorted(in_loss) if not agree([{name: held.get(name)} for held in changed])}
    if apart:
        ledger.gaps.append(
            f"one process: the loss depends on buffers that each rank updates from its own samples "
            f"({some(list(apart))}). Unless that is meant, all-reduce their updates"
        )


def compare(evidence: Evidence, ledger: Ledger) -> int:
    """Returns the number of steps before the ranks part."""
    left_out = exempt(evidence)
    steps = [[_without(window.step, left_out) for window in same] for same in evidence.steps]
    measures = parity.compare_ranks([Trace(taken) for taken in zip(*steps)])
    ledger.measures += measures
    difference = parity.first_difference(measures)
    if not difference:
        return len(steps)
    windows, summary = evidence.steps[difference.step - 1], parity.describe(difference)
    name = difference.parameters[0] if difference.parameters else next(iter(windows[0].step.gradients))
    if difference.detail.endswith("is not finite"):
        summary = f"training is not finite from optimizer step {difference.step}"
        backward = windows[0].last
        cause: _Cause = ("not-finite", "gives NaN or infinity", backward.loss_location if backward else None)
    elif _averaged_later(steps, difference):
        ledger.gaps.append(f"{summary}, but their weights are made equal again, as in local SGD")
        return difference.step - 1
    elif difference.comparison is Comparison.RANK_GRADIENTS:
        cause = _why_gradients(evidence, windows, name)
    else:
        cause = _why_weights(evidence, windows, name)
    if cause[0] == "rank-local-update" and evidence.events("comm_hook") and difference.comparison.endswith("gradients"):
        ledger.gaps.append(f"{summary}, which the script's communication hook may intend")
    else:
        ledger.mismatch(cause[0], summary, cause[1], cause[2], difference.step, difference.parameters)
    return difference.step - 1
