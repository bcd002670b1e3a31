"""What a rank of a user's script reports of its DataLoaders, which it numbers from 1."""

from __future__ import annotations

from dataclasses import dataclass

from . import Event


@dataclass(frozen=True)
class Sharding:
    """A ``DistributedSampler``. It is ``plain`` unless a subclass overrides it to deal as it likes.

    ``padding`` is the number of samples that it deals twice to make the shards equal, or less than 0 if it drops some.
    """

    replicas: int = 0
    plain: bool = False
    shuffled: bool = False
    seed: str = ""
    padding: int = 0


@dataclass(frozen=True)
class LoaderBuilt(Event):
    location: str | None
    sharding: Sharding


@dataclass(frozen=True)
class PassBegan(Event):
    """``length`` is in batches, and ``samples`` is the dataset's. ``workers`` are counted only for an iterable one.

    ``dealt`` is the number of processes among which accelerate deals out the sampler's batches. The pass is ``joined``
    if the script has entered a ``Join``. ``split`` is a digest of the indices of a ``Subset``.
    """

    loader: int
    location: str | None
    length: int | None
    sharding: Sharding = Sharding()
    replacement: bool = False
    dealt: int = 1
    workers: int = 0
    iterable: bool = False
    samples: int | None = None
    in_lightning: bool = False
    joined: bool = False
    split: str = ""


@dataclass(frozen=True)
class BatchDrawn(Event):
    """``epoch`` counts the loader's passes from 1. ``rows`` are fingerprints, and ``indices`` the sampler's.

    It is ``prefetched`` if a background thread drew it, at a time of its own.
    """

    loader: int
    epoch: int
    rows: tuple[str, ...]
    indices: tuple[str, ...] = ()
    prefetched: bool = False


@dataclass(frozen=True)
class LoaderExhausted(Event):
    """A pass has come to its end."""


@dataclass(frozen=True)
class OutOfInputs(Event):
    """The rank has left the body of a ``Join``, and imitates the collectives of those that still train.

    DDP ``divides_by_all`` ranks, or by those that still train. With ``zero``, this rank goes on stepping its shard.
    """

    location: str | None
    divides_by_all: bool = True
    zero: bool = False


@dataclass(frozen=True)
class JoinEnded(Event):
    """Every rank has run out of inputs."""
