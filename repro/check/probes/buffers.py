"""Records buffers, and follows those that training changes to the loss, as with a codebook's moving average."""

from __future__ import annotations

import functools
from typing import Any, Iterable, Iterator

import torch

from ...core.events.model import BufferInLoss, BuffersChanged, BuffersHeld
from ...core.trace import Stored
from . import flow
from .journal import RankJournal
from .sketch import sketch

# BatchNorm's statistics and the ranges of quantisation are each rank's own by design.
_BY_DESIGN = ("torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm", "torch.ao.")


def _named_buffers(models: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for number, model in enumerate(models):
        ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
        owner = f"{type(model).__name__}." if number else ""
        for prefix, module in model.named_modules():
            if any(kind.__module__.startswith(_BY_DESIGN) for kind in type(module).__mro__):
                continue
            for name, buffer in module.named_buffers(prefix=prefix, recurse=False):
                if buffer.layout == torch.strided and not (buffer.is_meta or buffer.is_quantized or name in ignored):
                    yield owner + name, buffer


class Buffers:
    def __init__(self, journal: RankJournal) -> None:
        self._journal = journal
        self._digests: dict[str, str] = {}
        self._origins: list[flow.Origin] = []

    def expire(self) -> None:
        while self._origins:
            self._origins.pop().live = False

    def record(self, models: Iterable[Any]) -> None:
        """Write the buffers that have changed since the last call, and follow them through the next step."""
        floats: dict[str, Stored] = {}
        integers: dict[str, Stored] = {}
        sizes, changed = {}, {}
        first = not self._digests
        for name, buffer in _named_buffers(models):
            stored = self._journal.trace.store(sketch(buffer))
            if self._digests.setdefault(name, stored.digest) != stored.digest:
                changed[name] = stored
                if stored.finite and buffer.is_floating_point():
                    self._follow(name, buffer)
            elif not hasattr(buffer, "to_local"):
                (floats if buffer.is_floating_point() else integers)[name] = stored
                sizes[name] = buffer.numel()
        if first and self._digests:
            self._journal.write(BuffersHeld(floats, integers, sizes))
        self._journal.write(BuffersChanged(changed))

    def _follow(self, name: str, buffer: Any) -> None:
        report = functools.partial(self._journal.write, BufferInLoss(name))
        self._origins.append(flow.Origin(lambda attached: report, ends_at_detach=False))
        flow.mark(buffer, self._origins[-1])
