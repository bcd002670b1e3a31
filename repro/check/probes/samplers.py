"""Finds the samplers of a DataLoader, and notes which epoch each has been told with ``set_epoch``.

Only torch's own classes are read by attribute. A sampler of the script's may call its attributes anything.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

from torch.utils.data import Dataset, DistributedSampler, RandomSampler, Sampler, WeightedRandomSampler

from ...core.events.data import Sharding
from ...record.recorder import Patches
from . import places

_EPOCH, _BY_SCRIPT = "_ddp_repro_epoch", "_ddp_repro_by_script"  # on a sampler, of the latest call of set_epoch


@dataclass(frozen=True)
class Told:
    """The ``epoch`` that a sampler was last told. ``by_script`` is ``None`` if nobody has told it one."""

    epoch: str
    by_script: bool | None


def samplers_of(loader: Any) -> list[Any]:
    """The loader's samplers, and those that they wrap."""
    found = [sampler for sampler in (loader.batch_sampler, loader.sampler) if sampler is not None]
    for sampler in found:  # the list grows on the way
        for held in getattr(sampler, "__dict__", {}).values():
            is_sampler = isinstance(held, Sampler) or hasattr(type(held), "set_epoch")
            if is_sampler and not isinstance(held, Dataset) and not any(held is known for known in found):
                found.append(held)
    return found


def sharding(samplers: list[Any]) -> Sharding:
    for sampler in samplers:
        if isinstance(sampler, DistributedSampler):
            kind = type(sampler)
            plain = kind.__iter__ is DistributedSampler.__iter__
            # Lightning's wrapper round another sampler pads as its base class does. Other subclasses may exist not to.
            of_lightning = "lightning" in kind.__module__ and kind.__name__ == "DistributedSamplerWrapper"
            pads = (plain or of_lightning) and {"total_size", "dataset"} <= vars(sampler).keys()
            return Sharding(  # a subclass need not set these
                replicas=int(getattr(sampler, "num_replicas", 0)),
                plain=plain,
                shuffled=bool(getattr(sampler, "shuffle", False)),
                seed=str(getattr(sampler, "seed", "")),
                padding=int(sampler.total_size - len(sampler.dataset)) if pads else 0,
            )
    return Sharding()


def draws_with_replacement(sampler: Any) -> bool:
    return isinstance(sampler, (RandomSampler, WeightedRandomSampler)) and bool(getattr(sampler, "replacement", False))


class EpochCalls:
    """Watches ``set_epoch`` in the classes of the samplers that loaders are built with."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._watched: set[type] = set()
        self.watch(DistributedSampler)

    def watch(self, kind: type) -> None:
        for owner in kind.__mro__:
            if "set_epoch" in vars(owner) and owner not in self._watched:
                self._watched.add(owner)
                self._patches.around(owner, "set_epoch", self._set_epoch)

    def told(self, samplers: list[Any]) -> tuple[Told, ...]:
        """Of those that need an epoch to shuffle anew.

        A sampler of a class that is not watched was put in after the loader was built. accelerate does that, and also
        tells it each epoch.
        """
        found = []
        for sampler in samplers:
            unshuffled = isinstance(sampler, DistributedSampler) and not getattr(sampler, "shuffle", True)
            if hasattr(sampler, "__dict__") and not self._watched.isdisjoint(type(sampler).__mro__) and not unshuffled:
                found.append(Told(vars(sampler).get(_EPOCH, "0"), vars(sampler).get(_BY_SCRIPT)))
        return tuple(found)

    def _set_epoch(self, original: Callable[..., Any], sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if hasattr(sampler, "__dict__"):
            epoch = " ".join(map(str, (*args, *kwargs.values())))
            vars(sampler).update({_EPOCH: epoch, _BY_SCRIPT: places.is_users(places.caller())})
        return original(sampler, *args, **kwargs)
