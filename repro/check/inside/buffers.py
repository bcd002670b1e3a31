"""Finds buffers that training changes and that the loss then depends on, such as a codebook's moving average."""

from __future__ import annotations

import functools
from typing import Any, Iterable

import torch

from . import flow
from .journal import Journal
from .sketch import sketch

# BatchNorm's statistics and the ranges of quantisation are each rank's own by design.
_BY_DESIGN = ("torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm", "torch.ao.")


class Buffers:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._digests: dict[str, str] = {}
        self._origins: list[flow.Origin] = []

    def expire(self) -> None:
        while self._origins:
            self._origins.pop().live = False

    def record(self, models: Iterable[Any]) -> None:
        """Write the buffers that have changed since the last call, and follow them through the next step."""
        changed = {}
        for number, model in enumerate(models):
            for prefix, module in model.named_modules(prefix=type(model).__name__ if number else ""):
                if any(kind.__module__.startswith(_BY_DESIGN) for kind in type(module).__mro__):
                    continue
                for name, buffer in module.named_buffers(prefix=prefix, recurse=False):
                    if not buffer.is_floating_point() or buffer.layout != torch.strided:
                        continue
                    stored = self._journal.trace.store(sketch(buffer))
                    if self._digests.setdefault(name, stored.digest) != stored.digest and stored.finite:
                        changed[name] = stored
                        self._follow(name, buffer)
        self._journal.event("buffers", changed=changed)

    def _follow(self, name: str, buffer: Any) -> None:
        report = functools.partial(self._journal.event, "buffer_in_loss", name=name)
        self._origins.append(flow.Origin(lambda attached: report, ends_at_detach=False))
        flow.mark(buffer, self._origins[-1])
