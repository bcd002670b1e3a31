"""What the ranks of a cell, and its reference, report."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Mapping

from ..stored import Stored
from . import Event


@dataclass(frozen=True)
class BackwardEnded(Event):
    """``collectives`` synced gradients during it; it is ``None`` where the backend does not count them.

    ``fingerprint`` is equal on all ranks after a sync, and otherwise not: a proof that needs no private counter.
    """

    collectives: int | None
    fingerprint: str
    recomputed: bool
    reentered: bool


@dataclass(frozen=True)
class Wrapping:
    """What made the model data-parallel. ``mesh`` is the shape of its ranks, and is empty if nothing did.

    ``parts`` are DDP's buckets, or the units of a ``sharded`` model. ``switches`` are its boolean attributes.
    """

    mesh: tuple[int, ...] = ()
    sharded: bool = False
    parts: int = 0
    comm_hook: str = ""
    switches: Mapping[str, bool] = field(default_factory=dict)
    tensors: int = 0  # that DDP syncs

    @property
    def world_size(self) -> int:
        return math.prod(self.mesh) if self.mesh else 0


@dataclass(frozen=True)
class TrainingEnded(Event):
    """``callers`` are the packages that led to a backward, and ``optimizers`` the classes that stepped.

    ``schedule`` is the class that ran a pipeline. A cell that resumes has a kind of ``loader`` with its ``workers``,
    and the names of the files that it ``saved``. PowerSGD has ``compressed`` some gradient or none.
    """

    dtypes: tuple[str, ...]
    callers: tuple[str, ...]
    optimizers: tuple[str, ...]
    compiled_graphs: int
    weights: Mapping[str, Stored]
    wrapping: Wrapping
    schedule: str
    loader: str
    workers: int
    saved: tuple[str, ...]
    compressed: bool


@dataclass(frozen=True)
class BatchTaken(Event):
    """The model was given the batch of this number."""

    index: int


@dataclass(frozen=True)
class BatchesBuilt(Event):
    """A digest of each batch that a user's factory gave this process."""

    digests: tuple[str, ...]


@dataclass(frozen=True)
class GradientsAtTheStart(Event):
    """What the batches of ``step`` give at the first weights. ``weights`` and ``batches`` stand for those in brief.

    Each gradient ``moved`` so far when every weight was changed by the share ``nudge``. ``norms`` are as in a ``Step``.
    """

    step: int
    weights: Stored
    batches: Stored
    gradients: Mapping[str, Stored]
    norms: Mapping[str, float]
    nudge: float
    moved: Mapping[str, float]


@dataclass(frozen=True)
class ReplayEnded(Event):
    """What a user's model did, besides computing its loss."""

    drew_random_numbers: bool
    changed_buffers: tuple[str, ...]


@dataclass(frozen=True)
class NoLargeBatch(Event):
    """A user's batches cannot be joined into one."""

    reason: str
