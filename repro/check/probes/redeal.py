"""The experiment that deals one global batch to the ranks in several ways. One process could not tell them apart.

It takes the place of the script's steps after the watched ones. The training loader gives the same samples again and
again, and no optimizer steps, so the weights stay as they are. Each way of dealing lasts one round of batches and
steps, or two where a framework fetches a batch ahead.
"""

from __future__ import annotations

import contextlib
import json
import random
import sys
from typing import Any, Callable, Iterable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import dataloader

from ...core.events.experiments import Deal, LayerOutput, RedealBegan, Redealt
from ...record.recorder import Patches
from . import dropout, places
from .collectives import Collectives
from .epoch_share import fingerprints
from .journal import RankJournal
from .sketch import Sketchbook, is_low_precision, tensors_in
from .tensors import held_by, local

_MOST_LAYERS = 2000  # calls in one round: the first that differs is wanted
_MOST_BATCHES = 2048  # in one round: more than any accumulation, so the script reads them for something else
_KEY = "ddp-repro/batch"


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


def _of_all_ranks(own: list[int], fetches_ahead: bool) -> tuple[list[list[int]], bool]:
    """Their batches, and whether any fetches ahead. A store needs no device, and no rank but the first reads all."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{_KEY}/{dist.get_rank()}", json.dumps([own, fetches_ahead]))
    if not dist.get_rank():
        batches, ahead = zip(*(json.loads(store.get(f"{_KEY}/{rank}")) for rank in range(dist.get_world_size())))
        # Each once, since the ranks that hold one model between them have the same.
        store.set(_KEY, json.dumps([list(dict.fromkeys(map(tuple, batches))), any(ahead)]))
    batches, ahead = json.loads(store.get(_KEY))
    return list(batches), bool(ahead)


def _deals(own: list[int], batches: list[list[int]]) -> dict[Deal, list[int]]:
    pool = [index for batch in batches for index in batch]
    mixed = [index for first in range(len(batches)) for index in pool[first :: len(batches)]]
    start = sum(map(len, batches[: batches.index(own)]))
    shuffled = random.Random(0).sample(own, len(own))
    return {
        Deal.AS_IT_WAS: own,
        Deal.SHUFFLED_WITHIN_RANKS: own[::-1] if shuffled == own else shuffled,
        Deal.ACROSS_RANKS: mixed[start : start + len(own)],
    }


def _normalise_each_alone(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """BatchNorm mixes the samples of a rank on purpose, and would hide all else. Its running statistics do not."""
    if len(args) > 5 and args[1] is not None:  # torch's modules pass all by position
        channels = torch.ones_like(args[2])  # and not the rank's own, which only DDP makes equal
        return original(args[0], 0 * channels, channels, *args[3:5], False, *args[6:], **kwargs)
    return original(*args, **kwargs)


class Redeal:
    """``then`` is called at its end."""

    def __init__(self, journal: RankJournal, loader: Any, collectives: Collectives, then: Callable[[], None]) -> None:
        self._journal, self._loader, self._collectives, self._then = journal, loader, collectives, then
        self._deals: dict[Deal, list[int]] = {}
        self._rounds: list[Deal | None] = [None]  # what each measures. The first is the one that was under way.
        self._patches = Patches()
        self._round, self._drawn, self._stepped = 0, 0, True
        self._layers: list[LayerOutput] = []
        self._low_precision = False
        self.running = False

    def start(self, asked: Any, fetches_ahead: bool) -> None:
        """It does not run where a batch has no indices, or there is nothing to deal. ``asked`` are the latest ones."""
        own = []
        with contextlib.suppress(TypeError, ValueError):
            own = [int(index) for index in asked] if isinstance(asked, list) else []
        self._journal.go_ahead(self._journal.park)  # from here a rank may wait for others, which is no hang
        with contextlib.suppress(Exception):  # the dataset may not be readable outside its workers
            batches, ahead = _of_all_ranks(own, fetches_ahead)
            if len(batches) > 1 and min(map(len, batches)) > 1:
                contents = fingerprints(self._batch([batch[0] for batch in batches[:2]]))
                self._journal.trace.write(RedealBegan(f"{len(self._loader.dataset)} {contents}"))
                self._deals = _deals(own, batches)
                for deal in Deal:
                    self._rounds += [None, deal] if ahead else [deal]
                self._install()
                self.running = True
        if not self.running:
            self._then()

    def _install(self) -> None:
        self._patches.around(dataloader._BaseDataLoaderIter, "__next__", self._next)
        self._patches.around(torch.nn.Module, "__call__", self._call)
        self._patches.around(F, "batch_norm", _normalise_each_alone)
        dropout.switch_off(self._patches)
        if "torch._dynamo" in sys.modules and hasattr(getattr(torch, "compiler", None), "set_stance"):
            with contextlib.suppress(RuntimeError):  # or these patches would have every graph compiled again
                torch.compiler.set_stance("force_eager")

    def _batch(self, indices: list[int]) -> Any:
        """Each sample from a seed of its own, so that it is augmented alike on whichever rank it lands."""
        samples = []
        for index in indices:
            _seed(index % 2**32)
            samples.append(self._loader.dataset[index])
        _seed(0)  # what is drawn once for a batch is then the same on all ranks
        return self._loader.collate_fn(samples)

    def _next(self, original: Callable[..., Any], iterator: Any) -> Any:
        if iterator._index_sampler is not self._loader._index_sampler or not torch.is_grad_enabled():
            return original(iterator)
        self._journal.advance(experimenting=True)
        self._drawn += 1
        if self._stepped:
            self._round, self._stepped, self._layers, self._drawn = self._round + 1, False, [], 0
        if self._round == len(self._rounds) or self._drawn > _MOST_BATCHES:
            self.running = False
            self._patches.close()
            self._then()
            return next(iterator)
        return self._batch(self._deals[next(filter(None, self._rounds[self._round :]))])

    def _call(self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        exchanges = self._collectives.exchanges
        output = original(module, *args, **kwargs)
        if self._rounds[self._round] and len(self._layers) < _MOST_LAYERS and torch.is_grad_enabled():
            with contextlib.suppress(Exception):  # it only names the place
                values = local(next(filter(torch.is_floating_point, tensors_in(output)))).detach()
                self._low_precision |= is_low_precision(values)
                if values.dim():  # a rank's loss changes with its samples
                    squares, exchanged = float(values.float().norm()) ** 2, exchanges != self._collectives.exchanges
                    layer = LayerOutput(type(module).__name__, places.here(), values.numel(), squares, exchanged)
                    self._layers.append(layer)
        return output

    def in_place_of_a_step(self, optimizer: Any, closure: Any, gradient_of: Callable[[Any, Any], Any]) -> Any:
        with torch.enable_grad():
            loss = closure() if callable(closure) else None
        self._stepped, deal = True, self._rounds[self._round]
        if deal:
            gradients: Iterable[tuple[str, Any]] = (
                (str(position), gradient_of(optimizer, held)) for position, held in enumerate(held_by(optimizer))
            )
            stored = Sketchbook(gradients).store(self._journal.trace)
            self._journal.trace.write(Redealt(deal, stored, tuple(self._layers), self._low_precision))
            self._layers = []
        self._journal.advance()
        return loss
