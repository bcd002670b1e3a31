"""The evidence of a cell that resumes: which samples each step took, and through what kind of loader."""

from __future__ import annotations

import sys
from typing import Any, Callable

from torch.utils.data import DataLoader, IterableDataset

from ...core.events.matrix import BatchTaken
from ...core.resume_axes import Loader
from .observer import Observer


def _orders_by_length(sampler: Any) -> bool:
    """Frameworks wrap a sampler in others."""
    inner = [getattr(sampler, name) for name in ("batch_sampler", "sampler") if hasattr(sampler, name)]
    return "LengthGrouped" in type(sampler).__name__ or any(map(_orders_by_length, inner))


class ResumeObserver(Observer):
    _has_trained = False  # since the last step

    def install(self) -> None:
        super().install()
        self.patches.around(self._workload, "batch", self._note_batch)
        stateful = getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None)
        for kind in filter(None, (DataLoader, stateful)):
            self.patches.around(kind, "__iter__", self._note_loader)

    def _note_batch(self, original: Callable[..., Any], index: int) -> Any:
        self._has_trained = True
        self.trace.write(BatchTaken(index))
        return original(index)

    def _note_loader(self, original: Callable[..., Any], loader: Any) -> Any:
        if hasattr(loader, "load_state_dict"):
            kind = Loader.STATEFUL
        elif isinstance(loader.dataset, IterableDataset):
            kind = Loader.ITERABLE
        else:
            kind = Loader.BY_LENGTH if _orders_by_length(loader) else Loader.PLAIN
        self._loader, self._workers = kind.value, loader.num_workers
        return original(loader)

    def _step(self, original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A distributed checkpoint steps a new optimizer to give it a state. Any harm shows in the next step."""
        if not (self._has_trained or args or kwargs.get("closure") or self._stepping):
            return original(optimizer, *args, **kwargs)
        return super()._step(original, optimizer, *args, **kwargs)

    def stepped(self, optimizer: Any, step: Any) -> None:
        super().stepped(optimizer, step)
        self._has_trained = False
