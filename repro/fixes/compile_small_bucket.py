"""Fix for compile-small-bucket.

The compiler splits a graph by DDP's bucket size, takes the first bucket to be 1 MiB whatever DDP was told, and asserts
that it is no larger than the others. So the first is capped too, as DDP itself caps it.

Assumes nothing: where a graph is split does not change its gradients.

Upstream: no report found.
Versions: torch 2.4 and later.
Cost: none.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

from typing import Any

import torch

_originals: dict[Any, Any] = {}


def _init(splitter: Any, bucket_bytes_cap: int, backend_compile_fn: Any, first_bucket_cap: int | None = None) -> None:
    if first_bucket_cap is None:
        first_bucket_cap = min(torch.distributed._DEFAULT_FIRST_BUCKET_BYTES, bucket_bytes_cap)
    (original,) = _originals.values()
    original(splitter, bucket_bytes_cap, backend_compile_fn, first_bucket_cap)


def apply() -> None:
    try:
        from torch._dynamo.backends.distributed import DDPOptimizer
    except ImportError as error:
        raise RuntimeError(f"torch {torch.__version__} cannot compile DDP. Run without this fix.") from error
    if not _originals:
        _originals[DDPOptimizer], DDPOptimizer.__init__ = DDPOptimizer.__init__, _init


def undo() -> None:
    while _originals:
        splitter, original = _originals.popitem()
        splitter.__init__ = original
