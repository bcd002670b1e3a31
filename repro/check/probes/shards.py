"""What adding the shards up would hide: shards that start as copies of each other, and how they are updated."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import torch
import torch.distributed as dist

from ...core.events.sharding import ShardsAtStart, ShardsUpdated
from . import places
from .journal import RankJournal
from .parameters import Census
from .samples import has_own_rule_for_shards, local
from .sketch import Sketchbook

_FEWEST_TELLING = 8  # elements of a row: fewer may repeat by design, and say little of a random generator


def _has_varied_rows(shard: Any) -> bool:
    """Constants, and one row over and over, are the same in every shard on purpose."""
    return shard.dim() > 1 and len(shard) > 1 and shard[0].numel() >= _FEWEST_TELLING and not shard[0].equal(shard[1])


def _collectives_so_far() -> int | None:
    with contextlib.suppress(AttributeError, RuntimeError):  # private, from torch 2.0, and only for gloo and NCCL
        return sum(int(group._get_sequence_number_for_group()) for group in dist.distributed_c10d._world.pg_map)
    return None


def _random_state() -> list[Any]:
    return [torch.get_rng_state().tolist(), torch.cuda.is_initialized() and torch.cuda.get_rng_state().tolist()]


class Shards:
    def __init__(self, journal: RankJournal, census: Census) -> None:
        self._journal, self._census = journal, census
        self._before: tuple[int | None, list[Any]] | None = None

    def step_begins(self, optimizer: Any) -> None:
        if not self._journal.trace.steps:
            self._record_the_start()
        if has_own_rule_for_shards(optimizer):
            self._before = _collectives_so_far(), _random_state()

    def stepped(self, optimizer: Any) -> None:
        if not self._before:
            return
        (collectives, state), self._before = self._before, None
        code = getattr(inspect.unwrap(type(optimizer).step), "__code__", None)
        updated = ShardsUpdated(
            number=self._journal.trace.steps,
            optimizer=type(optimizer).__name__,
            location=code and places.choose([(code.co_filename, code.co_firstlineno)]),
            silent=collectives is not None and collectives == _collectives_so_far(),
            random=state != _random_state(),
        )
        self._journal.write(updated)

    def _record_the_start(self) -> None:
        shards = {}
        for name, member in self._census.members.items():
            if member.layout.readable and len(member.layout.copy) > 1 and member.parameter.requires_grad:
                shard = local(member.parameter).detach()
                if _has_varied_rows(shard):
                    shards[name] = shard
        if shards:
            self._journal.write(ShardsAtStart(Sketchbook(shards).store(self._journal.trace)))
