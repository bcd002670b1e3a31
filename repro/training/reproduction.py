"""Runs a standalone reproduction inside a rank, under the recorder."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any, Sequence

import torch

from .. import fixes
from ..launch.inside.rank import seat
from ..trace import Step, Trace, TraceWriter, read_trace
from .recorder import Recorder


def importable(package: str) -> bool:
    """Whether a package is installed, without running it."""
    from importlib.util import find_spec

    return find_spec(package) is not None


def train(module: str, variant: str, fix_ids: Sequence[str]) -> None:
    script, device = importlib.import_module(module), torch.device(seat().device)
    fixes.apply(*fix_ids)
    model = script.build(seat().rank).to(device)
    with Recorder(TraceWriter(Path(seat().folder), f"rank{seat().rank}")) as recorder:
        recorder.watch(model)
        script.train(model, variant, seat().rank, device)


class _Follower(Recorder):
    """Starts each step from the weights that the ranks had, so that rounding does not add up over the steps."""

    def __init__(self, trace: TraceWriter, ranks: Sequence[Trace]) -> None:
        super().__init__(trace)
        self._ranks = ranks

    def stepped(self, optimizer: Any, step: Step) -> None:
        for rank in reversed(self._ranks):  # the stages of a pipeline each hold a part
            for taken in rank.steps[self.trace.steps - 1 : self.trace.steps]:
                for name, stored in taken.after.items():
                    # Through a list: old torch beside new numpy cannot convert.
                    self.parameters[name].data.copy_(torch.tensor(stored.load().tolist()).view(stored.shape))


def reference(module: str, variant: str) -> None:
    """No fix is applied here, so a fix is compared with stock torch."""
    script, device, folder = importlib.import_module(module), torch.device(seat().device), Path(seat().folder)
    ranks = [read_trace(folder, f"rank{rank}") for rank in range(script.WORLD_SIZE)]
    model = script.build(None).to(device)
    with _Follower(TraceWriter(folder, "reference"), ranks) as recorder:
        recorder.watch(model)
        script.reference(model, variant, device)
