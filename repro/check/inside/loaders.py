"""Records which samples each DataLoader hands to training."""

from __future__ import annotations

import collections
import contextlib
import weakref
from typing import Any, Callable

import torch
from torch.utils.data import DataLoader, dataloader

from ...training.recorder import Patches
from . import places
from .journal import Journal
from .sketch import tensors_in

_MOST_BATCHES = 2000  # of one loader, so that a long evaluation costs little


def _samplers(loader: Any) -> list[Any]:
    """The loader's sampler and those that it wraps."""
    found: list[Any] = []
    pending = [loader.batch_sampler, loader.sampler]
    while pending and len(found) < 16:
        sampler = pending.pop(0)
        if sampler is not None:
            found.append(sampler)
            pending += [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]
    return found


def _fingerprints(batch: Any) -> list[str]:
    """One for each row. Padding with zeros does not change it."""
    tensors = [t for t in tensors_in(batch) if t.dim() and t.numel() and not (t.is_sparse or t.is_complex())]
    sums = []
    for tensor in tensors:
        if len(tensor) == len(tensors[0]):
            rows = tensor.detach().reshape(len(tensor), -1)
            rows = rows[:, :: 1 + rows.shape[1] // 4096].to("cpu", torch.float64)
            sums.append((rows * torch.arange(1, rows.shape[1] + 1, device="cpu").double().sin()).sum(1).tolist())
    return [" ".join(f"{value:.10g}" for value in row) for row in zip(*sums)]


class Loaders:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._built: dict[int, str | None] = {}
        self._known: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._passes: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._count = 0
        self.latest: int | None = None  # the loader whose batch is being worked on

    def install(self, patches: Patches) -> None:
        patches.around(DataLoader, "__init__", self._build)
        patches.around(DataLoader, "__iter__", self._begin_pass)
        patches.around(dataloader._BaseDataLoaderIter, "_next_index", self._next_index)
        patches.around(dataloader._BaseDataLoaderIter, "__next__", self._next)

    def _build(self, original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        # By dataset, because Lightning and accelerate build the loader again.
        self._built.setdefault(id(loader.dataset), places.here())

    def _begin_pass(self, original: Callable[..., Any], loader: Any) -> Any:
        kept = getattr(loader, "_iterator", None)  # persistent workers keep their iterator
        if kept is not None:
            vars(kept).pop("_ddp_repro_indices", None)
        iterator = original(loader)
        if self._journal.active:
            with self._journal.watching("the DataLoader"):
                if loader not in self._known:
                    self._count += 1
                    self._known[loader] = {"loader": self._count, "passes": 0, "batches": 0}
                known = self._passes[iterator] = self._known[loader]
                known["passes"] += 1
                self._describe(loader, known)
        return iterator

    def _describe(self, loader: Any, known: dict[str, Any]) -> None:
        samplers, length = _samplers(loader), None
        if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
            with contextlib.suppress(TypeError, NotImplementedError):
                length = len(loader)
        shard = next((s for s in samplers if isinstance(s, torch.utils.data.DistributedSampler)), None)
        self._journal.event(
            "pass",
            loader=known["loader"],
            location=self._built.get(id(loader.dataset)) or places.here(),
            length=length,
            replacement=any(getattr(sampler, "replacement", False) is True for sampler in samplers),
            shuffled=bool(getattr(shard, "shuffle", False)),
            epoch=str(getattr(shard, "epoch", "")),
            seed=str(getattr(shard, "seed", "")),
            plain=type(shard) is torch.utils.data.DistributedSampler,
            # accelerate's sampler deals out the batches of the one that it wraps.
            dealt=max((int(getattr(sampler, "num_processes", 1)) for sampler in samplers), default=1),
            workers=loader.num_workers if isinstance(loader.dataset, torch.utils.data.IterableDataset) else 0,
            replicas=int(getattr(shard, "num_replicas", 0)),
        )

    def _next_index(self, original: Callable[..., Any], iterator: Any) -> Any:
        index = original(iterator)
        # Workers ask for indices well before their batches come out, in the same order.
        vars(iterator).setdefault("_ddp_repro_indices", collections.deque()).append(index)
        return index

    def _next(self, original: Callable[..., Any], iterator: Any) -> Any:
        try:
            batch = original(iterator)
        except StopIteration:
            self._journal.event("exhausted")
            raise
        asked = vars(iterator).get("_ddp_repro_indices")
        indices = asked.popleft() if asked else None
        known = self._passes.get(iterator) if self._journal.active else None
        if known:
            self._journal.advance()
            self.latest = known["loader"]
            known["batches"] += 1
            if known["batches"] <= _MOST_BATCHES:
                with self._journal.watching("the DataLoader"):
                    rows = _fingerprints(batch)
                    if isinstance(indices, list) and len(indices) == len(rows):
                        rows = [f"{index}|{row}" for index, row in zip(indices, rows)]
                    self._journal.event("batch", loader=known["loader"], epoch=known["passes"], rows=rows)
        return batch
