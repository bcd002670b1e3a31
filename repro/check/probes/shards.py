"""What adding the shards up would hide: shards that start as copies of each other."""

from __future__ import annotations

from typing import Any, Mapping

from ...core.events.sharding import ShardsAtStart
from .journal import RankJournal
from .parameters import Member
from .sketch import Sketchbook
from .tensors import local

_FEWEST_TELLING = 8  # elements of a row: fewer may repeat by design, and say little of a random generator


def _has_varied_rows(shard: Any) -> bool:
    """Constants, and one row over and over, are the same in every shard on purpose."""
    return shard.dim() > 1 and len(shard) > 1 and shard[0].numel() >= _FEWEST_TELLING and not shard[0].equal(shard[1])


def record_the_start(journal: RankJournal, members: Mapping[str, Member]) -> None:
    shards = {}
    for name, member in members.items():
        if member.layout.readable and len(member.layout.copy) > 1 and member.parameter.requires_grad:
            shard = local(member.parameter).detach()
            if _has_varied_rows(shard):
                shards[name] = shard
    if shards:
        journal.write(ShardsAtStart(Sketchbook(shards.items()).store(journal.trace)))
