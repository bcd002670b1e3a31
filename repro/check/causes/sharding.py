"""Faults of FSDP2, HSDP and DeepSpeed's ZeRO."""

from __future__ import annotations

from collections.abc import Collection

from ...catalogue import Bug
from ...catalogue.entries.fsdp import fsdp2_rank_branch, hsdp_skipped_unit
from ...catalogue.entries.other_strategies import deepspeed_rank_branch
from ...catalogue.entries.sync import last_backward_unsynced
from ...core.events.backward import Caller
from ...core.events.sharding import Sharded, StandsFor, SteppedEarly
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


def _reached_on_some_ranks(bug: Bug, windows: Windows, sharded: Collection[str]) -> Cause | None:
    for backwards in zip(*(window.backwards for window in windows)):
        reached = [set(backward.own) for backward in backwards]
        names = tuple(sorted((set.union(*reached) - set.intersection(*reached)).intersection(sharded)))
        if names:
            detail = "reaches different layers on different ranks, and their gradients are averaged together"
            return Cause(bug, detail, backwards[0].location, parameters=names)
    return None


def layers_mixed_up(evidence: Evidence, windows: Windows) -> Cause | None:
    """Some ranks have used layers that the others of their unit have not."""
    if replicas(evidence).pipeline or any(shard.zeros_for_unused for shard in evidence.of(Sharded)):
        return None
    return _reached_on_some_ranks(fsdp2_rank_branch.BUG, windows, copies_of(evidence.traces[0]))


def layers_mixed_up_by_zero(evidence: Evidence, windows: Windows) -> Cause | None:
    """ZeRO shows as a framework's backward, for layers whose pieces are not known. FSDP1's are."""
    last = windows[0].last
    if replicas(evidence).pipeline or not last or Caller.OTHER_FRAMEWORK not in last.callers:
        return None
    partitioned = {each.parameter for each in evidence.of(StandsFor) if not each.pieces}
    return _reached_on_some_ranks(deepspeed_rank_branch.BUG, windows, partitioned)


def fault_of_fsdp2(evidence: Evidence, windows: Windows) -> Cause | None:
    return stepped_before_the_sync(evidence, windows) or layers_mixed_up(evidence, windows)
