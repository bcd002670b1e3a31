"""Options of DDP that leave gradients unsynced, through no line of the script's own."""

from __future__ import annotations

from collections.abc import Iterator

from ...catalogue.entries import (
    delayed_all_reduce_race,
    forward_bypasses_ddp,
    last_backward_unsynced,
    python_reducer_unused,
    rank_local_update,
    skip_unused_divides_gradient,
    skip_unused_no_sync,
    skip_unused_rank_branch,
)
from ...core import parity
from ...core.events.backward import Expecting
from ...core.events.model import Wrapped
from ...core.outcome import Comparison
from ...core.text import some
from ..causes.unused import UNUSED_BUGS
from ..derived.agreement import Apart, parted
from ..derived.fits import fits, replay
from ..evidence import Evidence, agree_on
from ..finding import Finding, Gap
from ..replay import evenly
from ..rule import Found, Needs, Topic, rule
from ..windows import Window

# What the same divergence is put down to without these options.
_SAME_FAULT = (*UNUSED_BUGS, forward_bypasses_ddp.BUG, last_backward_unsynced.BUG, rank_local_update.BUG)


@rule(Topic.STRATEGY)
def unused_layers_unsynced(evidence: Evidence) -> Iterator[Found]:
    wraps = [wrap for wrap in evidence.of(Wrapped) if wrap.skips_unused or wrap.python_reducer]
    parting = parted(evidence, Apart.IN_GRADIENTS) if wraps else None
    if not parting:
        return
    name, seen, last = parting.worst, parting.difference, parting.windows[0].last
    reached_last = [window.last is not None and name in window.last.own for window in parting.windows]
    reached_at_all = any(window.sources.get(name) for window in parting.windows)
    for wrap in wraps:
        if name not in wrap.trainable or all(reached_last) or not reached_at_all:
            continue
        state = last.wrappers.get(wrap.wrapper) if last else None
        if not state or state.expecting is not Expecting.SYNC:  # then the script has kept DDP from syncing
            continue
        if wrap.python_reducer:
            bug, detail = python_reducer_unused.BUG, "builds DDP with the Python reducer"
        else:
            bug = skip_unused_rank_branch.BUG if any(reached_last) else skip_unused_no_sync.BUG
            detail = "builds DDP with skip_all_reduce_unused_params=True"
        yield Finding(bug, parity.describe(seen), detail, wrap.location, seen.step, seen.parameters, covers=_SAME_FAULT)
        return


def _passed_over(window: Window, wrap: Wrapped) -> set[str]:
    """The parameters that held a gradient during a synced backward which did not use them."""
    names: set[str] = set()
    for backward in window.backwards:
        state = backward.wrappers.get(wrap.wrapper)
        if state and state.expecting is Expecting.SYNC:
            names |= backward.carried.keys() - backward.own.keys()
    return names


@rule(Topic.STRATEGY, Needs.STEPS_OF_EVERY_RANK)
def skipped_layers_divided(evidence: Evidence) -> Iterator[Found]:
    """The ranks agree, but on another gradient than their own add up to, and only in the layers that were skipped."""
    wraps = [wrap for wrap in evidence.of(Wrapped) if wrap.skips_unused]
    misfit = fits(evidence).misfit if wraps else None
    if not misfit:
        return
    seen = replay(evidence, misfit.windows).against(evenly, Comparison.LARGE_BATCH)
    for wrap in wraps:
        if seen.parameters and _passed_over(misfit.windows[0], wrap).issuperset(seen.parameters):
            bug, detail = skip_unused_divides_gradient.BUG, "builds DDP with skip_all_reduce_unused_params=True"
            yield Finding(bug, parity.describe(seen), detail, wrap.location, seen.step, seen.parameters)


@rule(Topic.STRATEGY)
def all_reduce_not_awaited(evidence: Evidence) -> Iterator[Found]:
    """It is a race, so a run in which it did not strike proves nothing."""
    wrap = next((wrap for wrap in evidence.of(Wrapped) if wrap.delayed), None)
    if not wrap:
        return
    bug = delayed_all_reduce_race.BUG
    for windows in evidence.steps:
        gradients, number = [window.step.gradients for window in windows], windows[0].number
        names = tuple(name for name in wrap.delayed if not windows[0].step.skipped and not agree_on(name, gradients))
        if names:
            summary = f"ranks hold different gradients at optimizer step {number}"
            yield Finding(bug, summary, "builds DDP with a delayed all-reduce", wrap.location, number, names)
            return
    yield Gap(f"{some(wrap.delayed)}: nothing waits for their delayed all-reduce, so any step may meet {bug.id}")
