"""Faults of FSDP2 and HSDP."""

from __future__ import annotations

from ...catalogue.entries import fsdp2_rank_branch, hsdp_skipped_unit, last_backward_unsynced
from ...core.events.sharding import Sharded, SteppedEarly
from ..evidence import Evidence
from ..measurements.replicas import replicas
from ..wholes import copies_of
from ..windows import Windows
from .cause import Cause


def stepped_before_the_sync(evidence: Evidence, windows: Windows) -> Cause | None:
    for window in windows:
        for early in evidence.traces[window.position].of(SteppedEarly, step=window.number - 1):
            line = window.last.location if window.last else window.began.location
            if early.reduced and window.last is not None and set(window.last.own).isdisjoint(early.parameters):
                detail = "ends a step without running every unit"
                return Cause(hsdp_skipped_unit.BUG, detail, line, parameters=early.parameters)
            setter = "set_requires_all_reduce" if early.reduced else "set_requires_gradient_sync"
            detail = f"runs the step's last micro-batch under {setter}(False)"
            advice = f"Call {setter}(True) before the backward that precedes each optimizer step."
            return Cause(last_backward_unsynced.BUG, detail, line, advice, early.parameters)
    return None


def layers_mixed_up(evidence: Evidence, windows: Windows) -> Cause | None:
    """Some ranks have used layers that the others of their unit have not."""
    sharded = copies_of(evidence.traces[0])
    if replicas(evidence).pipeline or any(shard.zeros_for_unused for shard in evidence.of(Sharded)):
        return None
    for backwards in zip(*(window.backwards for window in windows)):
        reached = [set(backward.own) for backward in backwards]
        names = tuple(sorted((set.union(*reached) - set.intersection(*reached)).intersection(sharded)))
        if names:
            detail = "reaches different layers on different ranks, and their gradients are averaged together"
            return Cause(fsdp2_rank_branch.BUG, detail, backwards[0].location, parameters=names)
    return None


def fault_of_fsdp2(evidence: Evidence, windows: Windows) -> Cause | None:
    return stepped_before_the_sync(evidence, windows) or layers_mixed_up(evidence, windows)
