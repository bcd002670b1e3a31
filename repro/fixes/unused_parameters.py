"""Workaround for unused-parameters: find_unused_parameters=True.

DDP waits for a gradient from every trainable parameter, so one that the loss does not reach leaves its bucket unsent,
and the next forward raises. With the setting, DDP looks for them first. A parameter that no rank used keeps a missing
gradient, as on one device.

Upstream: https://github.com/pytorch/pytorch/issues/42793
Versions: torch 1.11 and later.
"""

from __future__ import annotations

from .join_unused_zero_gradient import report_nothing_as_used
from .shared.patching import Cure, Patches, apply_and_undo
from .shared.search import SAFE_SEARCH, search_where

SETTING = "find_unused_parameters=True"


@Cure
def turn_the_search_on(patches: Patches) -> None:
    # static_graph does a search of its own.
    search_where(
        lambda given: not (given.get("find_unused_parameters") or given.get("static_graph")), turn_the_search_on
    )


apply, undo = apply_and_undo("unused-parameters", *SAFE_SEARCH, report_nothing_as_used, turn_the_search_on)
