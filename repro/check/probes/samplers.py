"""Reads a DataLoader's samplers, and notes which of them are told their epoch."""

from __future__ import annotations

import dis
import linecache
import re
from types import FrameType
from typing import Any, Callable

from torch.utils.data import DistributedSampler

from ...core.events.data import Sharding
from ...record.recorder import Patches
from . import places

_MOST_SAMPLERS = 16  # a sampler may refer to itself
_TOLD = "_ddp_repro_told"
_CONSTANT_EPOCH = re.compile(r"set_epoch\((epoch=)?\d+\)")
# Repeated augmentation, as in DeiT and timm, gives the copies of one sample to different ranks.
_REPEATS = ("num_repeats", "repetitions", "repeat_count", "mini_repeat_count")


def samplers_of(loader: Any) -> list[Any]:
    """The loader's sampler and those that it wraps."""
    found: list[Any] = []
    pending = [loader.batch_sampler, loader.sampler]
    while pending and len(found) < _MOST_SAMPLERS:
        sampler = pending.pop(0)
        if sampler is not None:
            found.append(sampler)
            pending += [getattr(sampler, "batch_sampler", None), getattr(sampler, "sampler", None)]
    return found


def sharding(samplers: list[Any]) -> Sharding:
    for sampler in samplers:
        if isinstance(sampler, DistributedSampler):
            plain = type(sampler).__iter__ is DistributedSampler.__iter__
            return Sharding(  # a subclass need not set these
                replicas=int(getattr(sampler, "num_replicas", 0)),
                plain=plain,
                shuffled=bool(getattr(sampler, "shuffle", False)),
                seed=str(getattr(sampler, "seed", "")),
                epoch=str(getattr(sampler, "epoch", "")),
                padding=_padding(sampler),
            )
    return Sharding()


def _padding(sampler: Any) -> int:
    """Lightning's wrapper round another sampler pads as its base class does. Other subclasses may exist not to."""
    kind = type(sampler)
    if kind.__iter__ is not DistributedSampler.__iter__ and kind.__name__ != "DistributedSamplerWrapper":
        return 0
    return int(sampler.total_size - len(sampler.dataset)) if {"total_size", "dataset"} <= vars(sampler).keys() else 0


def repeats_on_purpose(sampler: Any) -> bool:
    for name in _REPEATS:
        times = getattr(sampler, name, None)
        if isinstance(times, int) and times > 1:
            return True
    return getattr(sampler, "replacement", False) is True


def shuffles_by_epoch(sampler: Any) -> bool:
    return hasattr(sampler, "set_epoch") and hasattr(sampler, "epoch") and bool(getattr(sampler, "shuffle", True))


def may_repeat(samplers: list[Any]) -> bool:
    """Whether one of them needs to be told each epoch, and nothing seen so far will tell it."""
    return any(shuffles_by_epoch(sampler) and not getattr(sampler, _TOLD, False) for sampler in samplers)


def _in_a_loop(frame: FrameType) -> bool:
    for instruction in dis.get_instructions(frame.f_code):
        jumps = instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs
        if jumps and instruction.argval <= frame.f_lasti <= instruction.offset:
            return True
    return False


def _will_be_called_again() -> bool:
    """Whether the running call of ``set_epoch`` stands in a loop, and its argument can change."""
    callers = [frame for frame in places.frames() if not places.ours(frame.f_code.co_filename)]
    line = linecache.getline(callers[0].f_code.co_filename, callers[0].f_lineno)
    for frame in callers:
        if _in_a_loop(frame):
            return not _CONSTANT_EPOCH.search(line)
        if frame.f_code.co_name == "<module>":  # what lies beyond is the launcher's
            break
    return False


class EpochCalls:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._watched: set[type] = set()
        self.watch(DistributedSampler)

    def watch(self, kind: type) -> None:
        for owner in kind.__mro__:
            if "set_epoch" in vars(owner) and owner not in self._watched:
                self._watched.add(owner)
                self._patches.around(owner, "set_epoch", self._set_epoch)

    def _set_epoch(self, original: Callable[..., Any], sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if hasattr(sampler, "__dict__") and not getattr(sampler, _TOLD, False):
            vars(sampler)[_TOLD] = _will_be_called_again()
        return original(sampler, *args, **kwargs)
