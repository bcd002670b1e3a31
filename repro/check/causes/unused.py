"""Parameters that DDP waits for in vain. Three bugs share that symptom."""

from __future__ import annotations

from ...catalogue import Bug
from ...catalogue.entries.ddp import multi_optimizer_unused_parameters, static_graph_changed, unused_parameters
from ...core.events.backward import BackwardRan, Caller, Expecting
from ...core.events.model import Wrapped
from ..evidence import Evidence, derived
from ..watched import Rank
from ..windows import Windows

# One error cannot tell these two apart.
UNUSED_BUGS = (unused_parameters.BUG, multi_optimizer_unused_parameters.BUG)


@derived
def has_static_graph(evidence: Evidence) -> bool:
    for backward in evidence.of(BackwardRan):
        for state in backward.wrappers.values():
            if state.static_graph:
                return True
    return False


@derived
def unused_parameter_bug(evidence: Evidence) -> Bug:
    """A static graph, optimizers or manual backwards that take turns, or the plain one."""
    if has_static_graph(evidence):
        return static_graph_changed.BUG
    wraps = evidence.of(Wrapped)
    one_wrapper = len(wraps) == len(evidence.traces)
    stepped = any(trace.steps for trace in evidence.traces)
    for backward in evidence.of(BackwardRan):
        manual = Caller.LIGHTNING_MANUAL_BACKWARD in backward.callers
        if wraps and ((one_wrapper and backward.optimizers > 1) or (manual and not stepped)):
            return multi_optimizer_unused_parameters.BUG
    return unused_parameters.BUG


def awaited_parameters(rank: Rank) -> tuple[str, ...]:
    """Those that DDP was waiting for when the rank's last backward ended."""
    backwards = rank.trace.of(BackwardRan)
    if not backwards:
        return ()
    last = backwards[-1]
    names: list[str] = []
    for wrap in rank.trace.of(Wrapped):
        state = last.wrappers.get(wrap.wrapper)
        if state and state.expecting is Expecting.SYNC and not wrap.find_unused:
            names.extend(name for name in wrap.trainable if name not in last.own)
    return tuple(names)


def moved_by_zeros(windows: Windows) -> tuple[str, ...]:
    """The parameters that no rank has used, and that the step moves because their gradient is zero and not None."""
    step, names = windows[0].step, []
    for name in step.gradients:
        if any(name in window.sources for window in windows):
            continue
        gradient = step.gradients[name]
        if gradient and not gradient.norm and step.before[name].digest != step.after[name].digest:
            names.append(name)
    return tuple(names)
