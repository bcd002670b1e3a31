"""Workaround for checkpoint-ready-twice: use_reentrant=False.

A reentrant checkpoint runs a backward of its own, so DDP's hooks fire twice for a block that is checkpointed twice, and
find_unused_parameters takes the block for unused. Without reentrance there is one backward, and the block is still
recomputed. Not every block can run that way, so the setting waits until a backward has shown that the job needs it.
That backward, like any with a reentrant checkpoint, is synced after it has run.

Upstream: https://github.com/ecmwf/WeatherGenerator/issues/1964
Versions: torch 1.11 and later.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from .shared.backward_sync import sync_what_is_reached
from .shared.engine import Backwards
from .shared.patching import Cure, Patches, apply_and_undo

SETTING = "use_reentrant=False"
_open_blocks: list[Any] = []  # those that run without reentrance


def _checkpoint(cls: Any, function: Any, preserve_rng_state: bool, *inputs: Any) -> Any:
    drops_gradients = not any(torch.is_tensor(each) and each.requires_grad for each in inputs)
    needed = drops_gradients or hasattr(DistributedDataParallel, "_ddp_repro_ready_twice")
    if cls is not CheckpointFunction or not needed or not torch.is_grad_enabled():
        return super(CheckpointFunction, cls).apply(function, preserve_rng_state, *inputs)
    block = functools.partial(_run_block, function)
    return checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=preserve_rng_state)


def _run_block(function: Callable[..., Any], *inputs: Any) -> Any:
    _open_blocks.append(function)
    try:
        return function(*inputs)
    except RuntimeError as error:
        if type(error) is not RuntimeError:  # the script may be waiting for it, as for a lack of memory
            raise
        raise drop_reentrance.refusal(f"a block fails with {SETTING}, so do not checkpoint it: {error}") from error
    finally:
        _open_blocks.pop()


def _refuse_a_backward_in_a_block(run: Callable[..., None], losses: Any, inputs: Any) -> None:
    if _open_blocks:
        raise RuntimeError("it calls backward(), which recomputing would repeat")
    run()


@Cure
def drop_reentrance(patches: Patches) -> None:
    if "use_reentrant" not in inspect.signature(checkpoint).parameters:
        raise RuntimeError(f"torch {torch.__version__} has only reentrant checkpointing. Upgrade to 1.11 or later.")
    # Not checkpoint() itself: scripts and libraries have already imported that by name.
    patches.replace(CheckpointFunction, "apply", classmethod(_checkpoint))
    Backwards(_refuse_a_backward_in_a_block).install(patches)


apply, undo = apply_and_undo("checkpoint-ready-twice", sync_what_is_reached, drop_reentrance)
