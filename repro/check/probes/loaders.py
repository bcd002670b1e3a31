"""Records which samples each DataLoader hands to the script, and which of its passes feeds training.

It also runs the other probes of the data: the random numbers of the script and of its workers, the rest of the rank's
share of the epoch, and the look at the next epoch.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
import weakref
import zlib
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch.utils.data import DataLoader, Subset, dataloader

from ...core.events.data import BatchDrawn, LoaderBuilt, LoaderExhausted, PassBegan
from ...core.events.resume import DatasetRead
from ...core.events.samples import Evaluated, WorkersInStep
from ...record import private_names
from ...record.recorder import Patches
from . import epoch_share, places, samplers
from .draws import Draws
from .epoch_share import Pass
from .journal import RankJournal
from .next_epoch import Epochs, LookAhead
from .sketch import tensors_in
from .workers import Workers

_MOST_BATCHES = 2000  # of one loader, or without one, so that a long evaluation costs little
_SPLIT_HEAD = 64  # indices: two random splits do not begin with as many equal ones
_ASKED = "_ddp_repro_indices"
_LIGHTNING = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


@dataclass
class _LoaderCount:
    number: int
    passes: int = 0
    batches: int = 0


def _dealt_among(sampler: Any) -> int:
    """accelerate's sampler deals out the batches of the one that it wraps."""
    return int(getattr(sampler, "num_processes", 1)) if type(sampler).__module__.startswith("accelerate.") else 1


def _size(sized: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(sized)
    return None


def _split(dataset: Any) -> str:
    if not isinstance(dataset, Subset):
        return ""
    head = ascii(list(itertools.islice(dataset.indices, _SPLIT_HEAD)))
    return f"{zlib.crc32(head.encode()):x} {_split(dataset.dataset)}"


class Loaders:
    def __init__(self, journal: RankJournal) -> None:
        self._journal = journal
        self._draws, self._workers = Draws(journal), Workers(journal.folder)
        self._built: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self._first_built: dict[int, str | None] = {}
        self._known: weakref.WeakKeyDictionary[Any, _LoaderCount] = weakref.WeakKeyDictionary()
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._count = self._evaluations = self._joins = 0
        self._drawn_from: Pass | None = None  # since the last step
        self._epochs = Epochs(journal)
        self._stepped_at = self._step_seconds = 0.0
        self._watch_is_over = False
        self.training: Pass | None = None  # the pass that fed the latest step
        self._ahead: LookAhead | None = None
        self.latest: int | None = None  # the loader whose batch is being worked on

    def install(self, patches: Patches) -> None:
        self._patches, self._epoch_calls = patches, samplers.EpochCalls(patches)
        patches.around(Subset, "__init__", self._build_subset)
        patches.around(DataLoader, "__init__", self._build)
        patches.around(DataLoader, "__iter__", self._begin_pass)
        patches.around(dataloader._BaseDataLoaderIter, "_next_index", self._next_index)
        patches.around(dataloader._BaseDataLoaderIter, "__next__", self._next)
        patches.around(torch.distributed.algorithms.join.Join, "__enter__", self._enter_join)
        self._draws.install(patches)
        self._workers.install(patches)

    def evaluated(self, digest: Callable[[], str]) -> None:
        """A model is being called without gradients. That tells of the data only where no loader does."""
        self._evaluations += 1
        if not self._count and self._evaluations <= _MOST_BATCHES:
            self._journal.write(Evaluated(digest()))

    def stepped(self) -> None:
        self._draws.stepped(self._journal.trace.steps)
        now = time.monotonic()
        self._stepped_at, self._step_seconds = now, now - (self._stepped_at or now)
        self._trained()

    def _trained(self) -> Pass | None:
        drawn_from, self._drawn_from = self._drawn_from, None
        if drawn_from and not drawn_from.exhausted:
            self.training = drawn_from
        if self.training:
            with self._journal.watching("the DataLoader"):
                self._epochs.trained(self.training, drew_a_batch=drawn_from is not None)
        return self.training

    def read_the_share(self) -> None:
        """After the last watched step: record this rank's whole share of the pass that feeds training."""
        self._watch_is_over = True
        share = self.training and epoch_share.read_share(self.training)
        if share:
            self._journal.write(share)

    def read_the_datasets(self) -> None:
        """After the last step of a launch of ``check-resume``."""
        for loader, known in list(self._known.items()):
            samples = epoch_share.read_some(loader)
            if samples:
                self._journal.write(DatasetRead(known.number, samples))

    def finish(self, optimizer: Any) -> None:
        """Ends the rank. It returns only to let the script show its next epoch."""
        training = self.training
        # A framework that has told a sampler this epoch will tell it the next.
        up_to_the_script = training and any(told.by_script is not False for told in training.told)
        if not training or not up_to_the_script or not training.needs_an_epoch or self._epochs.outcome:
            self._journal.park()
            return
        parameters = sum(parameter.numel() for group in optimizer.param_groups for parameter in group["params"])
        self._ahead = LookAhead(self._journal, self._epochs, training, parameters)
        self._ahead.start(self._patches, self._trained, self._step_seconds)

    def _enter_join(self, original: Callable[..., Any], join: Any) -> Any:
        self._joins += 1
        return original(join)

    def _build_subset(self, original: Callable[..., None], subset: Any, /, *args: Any, **kwargs: Any) -> None:
        original(subset, *args, **kwargs)
        vars(subset)[epoch_share.BUILT] = places.here()

    def _build(self, original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        with self._journal.watching("the DataLoader"):
            # By dataset, where Lightning or accelerate builds the script's loader again.
            first = self._first_built.setdefault(id(loader.dataset), places.here())
            self._built[loader] = places.here() if places.is_users(places.caller()) else first
            found = samplers.samplers_of(loader)
            for sampler in found:
                self._epoch_calls.watch(type(sampler))
            self._journal.write(LoaderBuilt(self._built[loader], samplers.sharding(found)))

    def _begin_pass(self, original: Callable[..., Any], loader: Any) -> Any:
        kept = private_names.read(loader, "_iterator") if getattr(loader, "persistent_workers", False) else None
        if kept is not None:
            vars(kept).pop(_ASKED, None)
        iterator = original(loader)
        if self._journal.active or self._watch_is_over:
            with self._journal.watching("the DataLoader"):
                if loader not in self._known:
                    self._count += 1
                    self._known[loader] = _LoaderCount(self._count)
                known = self._known[loader]
                known.passes += 1
                found = samplers.samplers_of(loader)
                began = self._describe(loader, known.number, found)
                of_torch = isinstance(iterator, dataloader._BaseDataLoaderIter)  # a subclass may bring its own
                self._passes[iterator] = Pass(
                    loader=loader,
                    began=began,
                    epoch=known.passes,
                    step=self._journal.trace.steps,
                    iterator=weakref.ref(iterator),
                    asked=vars(iterator).setdefault(_ASKED, []),
                    rest=private_names.read(iterator, "_sampler_iter") if of_torch else None,
                    told=self._epoch_calls.told(found),
                )
                self._journal.write(began)
        return iterator

    def _describe(self, loader: Any, number: int, found: list[Any]) -> PassBegan:
        iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        return PassBegan(
            loader=number,
            location=self._built.get(loader) or places.here(),
            length=None if iterable else _size(loader),
            samples=None if iterable else _size(loader.dataset),
            sharding=samplers.sharding(found),
            replacement=any(map(samplers.draws_with_replacement, found)),
            dealt=max(map(_dealt_among, found)),
            workers=int(loader.num_workers) if iterable else 0,
            iterable=iterable,
            in_lightning=places.caller().f_globals.get("__name__", "").startswith(_LIGHTNING),
            joined=self._joins > 0,
            split=_split(loader.dataset),
        )

    def _next_index(self, original: Callable[..., Any], iterator: Any) -> Any:
        index = original(iterator)
        # Workers ask for indices well before their batches come out, in the same order.
        vars(iterator).setdefault(_ASKED, []).append(index)
        return index

    def _next(self, original: Callable[..., Any], iterator: Any) -> Any:
        current = self._passes.get(iterator) if self._journal.active or self._ahead else None
        try:
            if current and self._ahead and self._ahead.cuts(current):
                raise StopIteration
            batch = original(iterator)
        except StopIteration:
            self._journal.write(LoaderExhausted())
            if current:
                current.exhausted = True
            raise
        if current:
            self._journal.advance()
            self.latest, self._drawn_from = current.began.loader, current
            with self._journal.watching("the DataLoader"):
                self._record(current, batch)
                self._compare_workers(current, iterator)
        return batch

    def _record(self, current: Pass, batch: Any) -> None:
        known = self._known[current.loader]
        asked = current.asked[current.drawn] if current.drawn < len(current.asked) else None
        current.drawn += 1
        known.batches += 1
        if current.drawn == 1:
            first = next(tensors_in(batch), None)
            current.first_rows = tuple(epoch_share.fingerprints(batch))
            if first is not None:
                current.first_batch = weakref.ref(first)
        if known.batches <= _MOST_BATCHES and self._journal.active:
            rows, prefetched = (
                tuple(epoch_share.fingerprints(batch)),
                threading.current_thread() != threading.main_thread(),
            )
            indices = epoch_share.indices_in(asked)
            self._journal.write(BatchDrawn(current.began.loader, current.epoch, rows, indices, prefetched))

    def _compare_workers(self, current: Pass, iterator: Any) -> None:
        # By then the first two have each given a batch.
        if current.epoch == 1 and current.drawn == 2 and current.loader.num_workers > 1:
            workers = private_names.read(iterator, "_workers", ())
            for generator in self._workers.in_step([worker.pid for worker in workers]):
                self._journal.write(WorkersInStep(current.began.loader, generator))
