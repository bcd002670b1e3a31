"""Workaround for multi-optimizer-unused-parameters: find_unused_parameters=True.

One reducer covers all the networks of a model, and each backward reaches only some, so DDP must search for unused
parameters. A backward that happens to reach them all then warns that the search is needless, and following that
advice brings the crash back. So that warning is dropped.

Upstream: https://github.com/Lightning-AI/pytorch-lightning/issues/19238
Versions: torch 1.11 and later.
"""

from __future__ import annotations

import warnings
from typing import Any, Callable

import torch
import torch.distributed as dist

from .join_unused_zero_gradient import report_nothing_as_used
from .shared.patching import Cure, Patches, apply_and_undo
from .shared.search import SAFE_SEARCH
from .unused_parameters import turn_the_search_on

SETTING = "find_unused_parameters=True"
_NEEDLESS = "find_unused_parameters=True was specified in DDP constructor, but did not find any"


def _prepare_quietly(original: Callable[..., None], reducer: Any, outputs: Any) -> None:
    # The reducer prints its warning from C++. Inside a tensor method, torch hands it to Python's filters instead.
    def prepare(element: float) -> float:
        original(reducer, outputs)
        return element

    if not any(message and message.pattern == _NEEDLESS for _, message, *_ in warnings.filters):
        warnings.filterwarnings("ignore", _NEEDLESS)
    torch.zeros(1, device="cpu").apply_(prepare)


@Cure
def drop_the_false_warning(patches: Patches) -> None:
    patches.around(dist.Reducer, "prepare_for_backward", _prepare_quietly)


apply, undo = apply_and_undo(
    "multi-optimizer-unused-parameters",
    *SAFE_SEARCH,
    report_nothing_as_used,
    turn_the_search_on,
    drop_the_false_warning,
)
