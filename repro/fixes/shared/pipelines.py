"""Importing torch's pipelines only when a fix is applied, as the import is slow and old releases lack it."""

from __future__ import annotations

import importlib
from typing import Any

import torch


def pipeline_class(module: str, name: str, method: str) -> Any:
    """A class of ``torch.distributed.pipelining.<module>``. Refuses unless it has the method that a fix needs."""
    try:
        owner = getattr(importlib.import_module(f"torch.distributed.pipelining.{module}"), name)
        getattr(owner, method)
    except (ImportError, AttributeError) as error:
        missing = f"torch {torch.__version__} has no {name}.{method} in torch.distributed.pipelining"
        raise RuntimeError(f"{missing}. Run without this fix.") from error
    return owner
