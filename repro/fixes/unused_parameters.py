"""Fix for unused-parameters.

DDP waits for a gradient from every trainable parameter, so one that the loss does not reach leaves its
bucket unsent, and the next forward raises. With find_unused_parameters, DDP looks for them first. A
parameter that no rank used keeps a missing gradient, as on one device. static_graph does its own search.

Upstream: https://github.com/pytorch/pytorch/issues/42793
Versions: torch 1.11 and later.
Cost: a walk of the autograd graph and one small all-reduce in each synced backward.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

import functools
import gc
import inspect
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

_original: Any = None


def _rebuild_existing_wrappers() -> None:
    gc.collect()
    wrappers = [found for found in gc.get_objects() if issubclass(type(found), DistributedDataParallel)]
    for ddp in wrappers if dist.is_initialized() else ():
        if ddp.find_unused_parameters or getattr(ddp, "static_graph", False):
            continue
        if ddp.process_group is not dist.group.WORLD or ddp._get_ddp_logging_data().get("comm_hook"):
            raise RuntimeError("a DDP model with its own process group or comm hook exists. Apply the fix before it.")
        # The reducer copies the flag when it is built, and unpickling is DDP's own way to build another.
        ddp.__setstate__({**ddp.__getstate__(), "find_unused_parameters": True})


def apply() -> None:
    global _original
    if _original is not None:
        return
    _rebuild_existing_wrappers()
    build = _original = DistributedDataParallel.__init__

    @functools.wraps(build)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(build).bind(*args, **kwargs)
        if not call.arguments.get("static_graph"):
            call.arguments["find_unused_parameters"] = True
        build(*call.args, **call.kwargs)

    DistributedDataParallel.__init__ = __init__


def undo() -> None:
    """Wrappers that exist keep searching."""
    global _original
    if _original is not None:
        DistributedDataParallel.__init__, _original = _original, None
