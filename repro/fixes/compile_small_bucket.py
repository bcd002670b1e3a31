"""Fix for compile-small-bucket.

The compiler splits a graph by DDP's bucket size, takes the first bucket to be 1 MiB whatever DDP was told, and asserts
that it is no larger than the others. So the first is capped too, as DDP itself caps it.

Upstream: no report found.
Versions: torch 2.4 and later.
"""

from __future__ import annotations

from typing import Any, Callable

import torch

from .shared.patching import Cure, Patches, apply_and_undo


def _build_splitter(
    original: Callable[..., None],
    splitter: Any,
    bucket_bytes_cap: int,
    backend_compile_fn: Any,
    first_bucket_cap: int | None = None,
) -> None:
    if first_bucket_cap is None:
        first_bucket_cap = min(torch.distributed._DEFAULT_FIRST_BUCKET_BYTES, bucket_bytes_cap)
    original(splitter, bucket_bytes_cap, backend_compile_fn, first_bucket_cap)


@Cure
def cap_the_first_bucket(patches: Patches) -> None:
    try:
        from torch._dynamo.backends.distributed import DDPOptimizer
    except ImportError as error:
        raise RuntimeError(f"torch {torch.__version__} cannot compile DDP. Run without this fix.") from error
    patches.around(DDPOptimizer, "__init__", _build_splitter)


apply, undo = apply_and_undo("compile-small-bucket", cap_the_first_bucket)
