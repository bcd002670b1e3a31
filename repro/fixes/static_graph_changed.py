"""Workaround for static-graph-changed: find_unused_parameters=True in place of static_graph=True.

static_graph=True promises that every backward reaches the same parameters. Where they differ, no patch can keep the
promise, so this one withdraws it, and DDP searches for unused parameters each time.

Upstream: https://github.com/pytorch/pytorch/pull/55248
Versions: torch 1.11 and later.
"""

from __future__ import annotations

from typing import Any, Callable

from torch.nn.parallel import DistributedDataParallel

from .join_unused_zero_gradient import report_nothing_as_used
from .shared.patching import Cure, Patches, apply_and_undo
from .shared.search import SAFE_SEARCH, refuse_to_lose_gradients, search_where
from .shared.wrappers import renew_reducer

SETTING = "find_unused_parameters=True in place of static_graph=True"


def _search_instead(original: Callable[..., None], ddp: Any) -> None:
    refuse_to_lose_gradients(ddp, withdraw_static_graph)
    ddp.static_graph = True  # so that search_where() gives the new reducer the search in its place
    renew_reducer(ddp, withdraw_static_graph)


@Cure
def withdraw_static_graph(patches: Patches) -> None:
    if not hasattr(DistributedDataParallel, "_set_static_graph"):
        raise RuntimeError("this torch has no static_graph. Run without this workaround.")
    search_where(lambda given: given.get("static_graph"), withdraw_static_graph)
    # torch's own error message teaches _set_static_graph(), so scripts call that too.
    patches.around(DistributedDataParallel, "_set_static_graph", _search_instead)


apply, undo = apply_and_undo("static-graph-changed", *SAFE_SEARCH, report_nothing_as_used, withdraw_static_graph)
