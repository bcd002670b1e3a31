"""Records both ends of the backward that a pipeline's stages pass on: which gradient is of which activation."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from ...core.events.sharding import CrossedStages
from ...record.leaves import leaves_behind
from . import places
from .journal import RankJournal
from .sketch import sketch, tensors_in
from .tensors import local


def _write(journal: RankJournal, activation: Any, computed: bool, gradient: Any) -> None:
    with journal.watching("a pipeline's stages"):
        if gradient is not None and local(activation).numel() > 1:
            digest = journal.trace.store(sketch(local(activation)), keep_values=False).digest
            journal.write(CrossedStages(digest, journal.trace.store(sketch(local(gradient))), computed, places.here()))


def watch(journal: RankJournal, roots: list[Any], incoming: Any) -> list[Callable[[], None]]:
    """Before a backward. Returns how to remove the hooks."""
    for root, gradient in zip(roots, tensors_in(incoming)):
        _write(journal, root, False, gradient)
    received = [leaf for leaf in leaves_behind(roots, torch.Tensor) if not isinstance(leaf, torch.nn.Parameter)]
    return [leaf.register_hook(functools.partial(_write, journal, leaf, True)).remove for leaf in received]
