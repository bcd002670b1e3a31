"""Runs a standalone reproduction inside a rank, under the recorder."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Sequence

import torch

from ... import fixes
from ...core.trace import TraceWriter, read_trace
from ...launch.inside.rank import rank_context
from ...record.recorder import Recorder
from ...record.reference import Reference


def importable(package: str) -> bool:
    """Whether a package is installed, without running it."""
    from importlib.util import find_spec

    return find_spec(package) is not None


def train(module: str, variant: str, fix_ids: Sequence[str]) -> None:
    script, device = importlib.import_module(module), torch.device(rank_context().device)
    fixes.apply(*fix_ids)
    model = script.build(rank_context().rank).to(device)
    with Recorder(TraceWriter(Path(rank_context().folder), f"rank{rank_context().rank}")) as recorder:
        recorder.watch(model)
        script.train(model, variant, rank_context().rank, device)


def reference(module: str, variant: str) -> None:
    """No fix is applied here, so a fix is compared with stock torch."""
    script, device, folder = (
        importlib.import_module(module),
        torch.device(rank_context().device),
        Path(rank_context().folder),
    )
    ranks = [read_trace(folder, f"rank{rank}") for rank in range(script.WORLD_SIZE)]
    model = script.build(None).to(device)
    with Reference(TraceWriter(folder, "reference"), model, ranks):
        script.reference(model, variant, device)
