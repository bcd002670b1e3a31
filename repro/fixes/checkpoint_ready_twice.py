"""Fix for checkpoint-ready-twice.

A reentrant checkpoint runs a backward of its own, so DDP's hooks fire twice for a block that is
checkpointed twice, and find_unused_parameters takes the block for unused. Without reentrance there is
one backward, and the block is still recomputed.

Upstream: https://github.com/ecmwf/WeatherGenerator/issues/1964
Versions: torch 1.11 and later.
Cost: the forward pass keeps its autograd graph, though not its activations.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

import inspect
from typing import Any, Callable

import torch
from torch.utils.checkpoint import CheckpointFunction, checkpoint


def _without_reentrance(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)


def apply() -> None:
    if "use_reentrant" not in inspect.signature(checkpoint).parameters:
        raise RuntimeError(f"torch {torch.__version__} has only reentrant checkpointing. Upgrade to 1.11 or later.")
    # Not checkpoint() itself: scripts and libraries have already imported that by name.
    CheckpointFunction.apply = staticmethod(_without_reentrance)


def undo() -> None:
    if CheckpointFunction.apply is _without_reentrance:
        del CheckpointFunction.apply  # the real one is inherited from autograd.Function
