"""Fix for multi-optimizer-unused-parameters.

One reducer covers all the networks of a model, and each backward reaches only some, so DDP must search
for unused parameters. A backward that happens to reach them all then warns that the search is needless,
and following that advice brings the crash back. The warning comes from C++, past Python's filters. So the
reducer gets one spare parameter, which no backward reaches and which the model does not keep.

Upstream: https://github.com/Lightning-AI/pytorch-lightning/issues/19238
Versions: torch 1.11 and later.
Cost: a walk of the autograd graph and one small all-reduce in each synced backward.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
from typing import Any, Iterator

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

_original: Any = None


@contextlib.contextmanager
def _spare_parameter(module: Any) -> Iterator[None]:
    trainable = next((p for p in module.parameters() if p.requires_grad), None)
    module._spare_for_ddp = None if trainable is None else torch.nn.Parameter(trainable.new_zeros(1))
    try:
        yield
    finally:
        del module._spare_for_ddp


def _rebuild_existing_wrappers() -> None:
    gc.collect()
    wrappers = [found for found in gc.get_objects() if issubclass(type(found), DistributedDataParallel)]
    for ddp in wrappers if dist.is_initialized() else ():
        if getattr(ddp, "static_graph", False) or hasattr(ddp, "_has_spare"):
            continue
        if ddp.process_group is not dist.group.WORLD or ddp._get_ddp_logging_data().get("comm_hook"):
            raise RuntimeError("a DDP model with its own process group or comm hook exists. Apply the fix before it.")
        # The reducer copies the flag when it is built, and unpickling is DDP's own way to build another.
        with _spare_parameter(ddp.module):
            ddp.__setstate__({**ddp.__getstate__(), "find_unused_parameters": True, "_has_spare": True})


def apply() -> None:
    global _original
    if _original is not None:
        return
    _rebuild_existing_wrappers()
    build = _original = DistributedDataParallel.__init__

    @functools.wraps(build)
    def __init__(ddp: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(build).bind(ddp, *args, **kwargs)
        if call.arguments.get("static_graph"):
            return build(ddp, *args, **kwargs)
        call.arguments["find_unused_parameters"] = True
        with _spare_parameter(call.arguments["module"]):
            build(*call.args, **call.kwargs)
        ddp._has_spare = True

    DistributedDataParallel.__init__ = __init__


def undo() -> None:
    """Wrappers that exist keep searching."""
    global _original
    if _original is not None:
        DistributedDataParallel.__init__, _original = _original, None
