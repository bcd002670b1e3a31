"""Whether the ranks are meant to hold the same model."""

from __future__ import annotations

import dataclasses

from ...core.events.backward import BackwardRan
from ...core.events.model import Wrapped
from ...core.events.sharding import Sharded
from ...core.events.updates import StepBegan
from ..evidence import Evidence, derived
from ..windows import Window

_POINT_TO_POINT = {"send", "recv", "batch_isend_irecv"}
_ALL_TO_ALL = {"all_to_all", "all_to_all_single"}


def _collectives_called(evidence: Evidence) -> set[str]:
    called: set[str] = set()
    for backward in evidence.of(BackwardRan):
        called.update(backward.collectives)
    for began in evidence.of(StepBegan):
        called.update(began.collectives)
    return called


def _shapes(window: Window) -> frozenset[tuple[str, tuple[int, ...]]]:
    return frozenset((name, held.shape) for name, held in window.step.before.items())


@derived
def obstacle(evidence: Evidence) -> str:
    """Why the steps are not those of data parallelism, whole or under FSDP2, or the empty string."""
    wraps = evidence.of(Wrapped)
    sharded = in_backward = False
    for window in evidence.windows:
        sharded |= window.began.sharded
        in_backward |= window.began.in_backward
    shards, watched = evidence.of(Sharded), {rank.number for rank in evidence.job.ranks}
    if sharded or not all(shard.copy for shard in shards):
        return "the parameters are sharded in a way that cannot be read, as by FSDP1, DeepSpeed or tensor parallelism"
    if any(len(shard.peers) != evidence.world for shard in shards):
        return "FSDP spans only a group of the ranks"
    if not all(watched.issuperset(shard.copy) for shard in shards):
        return "some shards are on ranks that were not watched"
    if any(wrap.ranks != evidence.world for wrap in wraps):
        return "DDP spans only a group of the ranks"
    if in_backward:
        return "the optimizer steps within the backward"
    if wraps or shards:
        return ""
    called = _collectives_called(evidence)
    if called & _POINT_TO_POINT or len(set(map(_shapes, evidence.steps[0]))) > 1:
        return "the ranks hold different parts of the model"
    if called & _ALL_TO_ALL:
        return "the ranks exchange activations, as in expert parallelism"
    return ""


@derived
def among_peers(evidence: Evidence) -> Evidence | None:
    """Only the first rank and those that average their gradients with it, as if they were the whole job.

    Whatever the strategy, they should have different samples and one schedule. The others may rightly share their
    samples, as the ranks of a tensor-parallel group do. ``None`` if there are no such ranks, or they are not known.
    """
    first = evidence.traces[0]
    groups = [shard.peers for shard in first.of(Sharded)] + [wrap.peers for wrap in first.of(Wrapped)]
    peers = max(groups, key=len, default=())
    kept = [index for index, rank in enumerate(evidence.job.ranks) if rank.number in peers]
    if len(kept) < 2:
        return None
    steps = []
    for windows in evidence.steps:
        steps.append(tuple(windows[index] for index in kept))
    job = dataclasses.replace(evidence.job, ranks=tuple(evidence.job.ranks[index] for index in kept))
    return Evidence(job, tuple(evidence.traces[index] for index in kept), tuple(steps), len(peers), evidence.private)
