"""Adds the shards of FSDP2 up, so that such a run reads as if every rank held the model whole."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..core.events.backward import BackwardRan
from ..core.events.sharding import Sharded
from ..core.events.updates import Clipped
from ..core.stored import InMemory
from ..core.trace import Moment, Step, Stored, Trace
from .watched import Rank

# The fields that hold what a parameter or its ``.grad`` held. A rank's own gradient is whole already.
_OF_SHARDS: dict[type, tuple[str, ...]] = {
    Step: ("gradients", "before", "after"),
    BackwardRan: ("after", "carried"),
    Clipped: ("gradients",),
}

_Tensors = Mapping[str, Stored | None]
_Copies = Mapping[str, tuple[int, ...]]


class Whole(Mapping[str, Any]):
    """One rank's tensors, each with the other shards of its copy added when it is asked for."""

    def __init__(self, by_rank: Mapping[int, _Tensors], rank: int, copies: _Copies) -> None:
        self.own = by_rank[rank]
        self._by_rank, self._rank, self._copies = by_rank, rank, copies

    def shards(self, name: str) -> list[Stored | None]:
        return [self._by_rank[rank].get(name) for rank in self._holders(name)]

    def _holders(self, name: str) -> tuple[int, ...]:
        return self._copies.get(name, (self._rank,))

    def __contains__(self, name: Any) -> bool:
        return any(name in self._by_rank[rank] for rank in self._holders(name))

    def __iter__(self) -> Iterator[str]:
        yield from self.own
        yield from (name for name in self._copies if name not in self.own and name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Stored | None:
        if name not in self:
            raise KeyError(name)
        shards = list(filter(None, self.shards(name)))
        if len(shards) < 2 or len({shard.shape for shard in shards}) > 1:
            return self.own.get(name) or next(iter(shards), None)
        return InMemory.of(sum(shard.load().astype(float) for shard in shards))


def copies_of(trace: Trace) -> dict[str, tuple[int, ...]]:
    """For each sharded parameter, the ranks whose shards make one whole with this rank's."""
    copies = {}
    for sharded in trace.of(Sharded):
        if sharded.copy:
            copies.update(dict.fromkeys(sharded.parameters, sharded.copy))
    return copies


def _by_kind(trace: Trace) -> dict[type, Sequence[Any]]:
    return {Step: trace.steps, BackwardRan: trace.of(BackwardRan), Clipped: trace.of(Clipped)}


def _made_whole(rank: int, trace: Trace, records: Mapping[int, Mapping[type, Sequence[Any]]]) -> Trace:
    copies = copies_of(trace)
    holders = {rank}.union(*copies.values())
    if len(holders) == 1 or not holders <= records.keys():
        return trace

    def whole(kind: type, index: int) -> Any:
        """``None`` if another rank did not get that far."""
        if any(index >= len(records[holder][kind]) for holder in holders):
            return None
        own, changes = records[rank][kind][index], {}
        for field in _OF_SHARDS[kind]:
            if getattr(own, field) is not None:
                by_rank = {holder: getattr(records[holder][kind][index], field) or {} for holder in holders}
                changes[field] = Whole(by_rank, rank, copies)
        return dataclasses.replace(own, **changes)

    steps = [whole(Step, index) or step for index, step in enumerate(trace.steps)]
    moments, seen = [], Counter[type]()
    for moment in trace.moments:
        kind = type(moment.event)
        event = whole(kind, seen[kind]) if kind in _OF_SHARDS else None
        seen[kind] += 1
        moments.append(Moment(moment.step, event) if event else moment)
    return Trace(tuple(steps), tuple(moments))


def traces_of(ranks: Sequence[Rank]) -> tuple[Trace, ...]:
    """The ranks of a copy take part in each other's every backward, so their records line up."""
    records = {rank.number: _by_kind(rank.trace) for rank in ranks}
    return tuple(_made_whole(rank.number, rank.trace, records) for rank in ranks)
