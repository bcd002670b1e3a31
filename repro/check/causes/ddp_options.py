"""Options and faults of DDP itself that give wrong gradients, through no line of the script's own."""

from __future__ import annotations

from ...catalogue.entries.compile import python_reducer_unused
from ...catalogue.entries.ddp import (
    skip_unused_divides_gradient,
    skip_unused_no_sync,
    skip_unused_rank_branch,
    sparse_gradient_shared,
)
from ...core.events.backward import Expecting, SparseGradient
from ...core.events.model import Wrapped
from ...core.outcome import Measure
from ..evidence import Evidence
from ..windows import Window, Windows
from .cause import Cause

_SKIPS = "builds DDP with skip_all_reduce_unused_params=True"


def unused_layers_unsynced(evidence: Evidence, windows: Windows, name: str) -> Cause | None:
    """The parameter had a gradient, but the step's last backward did not reach it on every rank."""
    last = windows[0].last
    reached_last = [window.last is not None and name in window.last.own for window in windows]
    if not last or all(reached_last) or not any(window.sources.get(name) for window in windows):
        return None
    for wrap in evidence.of(Wrapped):
        state = last.wrappers.get(wrap.wrapper)
        if name in wrap.trainable and state and state.expecting is Expecting.SYNC:
            if wrap.python_reducer:
                return Cause(python_reducer_unused.BUG, "builds DDP with the Python reducer", wrap.location)
            if wrap.skips_unused:
                bug = skip_unused_rank_branch.BUG if any(reached_last) else skip_unused_no_sync.BUG
                return Cause(bug, _SKIPS, wrap.location)
    return None


def _passed_over(window: Window, wrap: Wrapped) -> set[str]:
    """The parameters that held a gradient during a synced backward which did not use them."""
    names: set[str] = set()
    for backward in window.backwards:
        state = backward.wrappers.get(wrap.wrapper)
        if state and state.expecting is Expecting.SYNC:
            names |= backward.carried.keys() - backward.own.keys()
    return names


def wrong_mean(evidence: Evidence, windows: Windows, seen: Measure) -> Cause | None:
    """The ranks agree, but on another gradient than their own add up to. ``seen`` is against the plain mean."""
    sparse = {each.parameter for each in evidence.of(SparseGradient)}
    for wrap in evidence.of(Wrapped) if seen.parameters else ():
        if wrap.skips_unused and _passed_over(windows[0], wrap).issuperset(seen.parameters):
            return Cause(skip_unused_divides_gradient.BUG, _SKIPS, wrap.location, parameters=seen.parameters)
        if sparse.intersection(wrap.parameters) and sparse.isdisjoint(seen.parameters):
            detail = f"builds DDP over a model in which {min(sparse)} has a sparse gradient"
            return Cause(sparse_gradient_shared.BUG, detail, wrap.location, parameters=seen.parameters)
    return None
