"""Fix for static-graph-changed.

static_graph=True promises that every backward reaches the same parameters. Where they differ, no patch
can keep the promise, so this one withdraws it, and DDP searches for unused parameters each time.

Upstream: https://github.com/pytorch/pytorch/pull/55248
Versions: torch 1.11 and later.
Cost: static_graph is off; a walk of the autograd graph and one small all-reduce in each synced backward.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

import functools
import gc
import inspect
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

_DYNAMIC = {"static_graph": False, "find_unused_parameters": True}
_originals: dict[str, Any] = {}


def _make_dynamic(ddp: Any) -> None:
    if ddp.process_group is not dist.group.WORLD or ddp._get_ddp_logging_data().get("comm_hook"):
        raise RuntimeError("a DDP model with its own process group or comm hook exists. Apply the fix before it.")
    # The reducer cannot leave static_graph, and unpickling is DDP's own way to build another.
    ddp.__setstate__({**ddp.__getstate__(), **_DYNAMIC})


def apply() -> None:
    if _originals:
        return
    if not hasattr(DistributedDataParallel, "_set_static_graph"):
        raise RuntimeError("this torch has no static_graph. Run without this fix.")
    gc.collect()
    for found in gc.get_objects() if dist.is_initialized() else ():
        if issubclass(type(found), DistributedDataParallel) and found.static_graph:
            _make_dynamic(found)
    build = DistributedDataParallel.__init__

    @functools.wraps(build)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(build).bind(*args, **kwargs)
        if call.arguments.get("static_graph"):
            call.arguments.update(_DYNAMIC)
        build(*call.args, **call.kwargs)

    # torch's own error message teaches _set_static_graph(), so scripts call that too.
    for name, patch in (("__init__", __init__), ("_set_static_graph", _make_dynamic)):
        _originals[name] = getattr(DistributedDataParallel, name)
        setattr(DistributedDataParallel, name, patch)


def undo() -> None:
    """Wrappers that exist stay dynamic."""
    while _originals:
        setattr(DistributedDataParallel, *_originals.popitem())
