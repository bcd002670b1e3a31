"""Watches ``Join``, under which a rank that has run out of inputs waits while the others train on."""

from __future__ import annotations

from typing import Any, Callable

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ...core.events.data import JoinEnded, OutOfInputs
from ...record import private_names
from ...record.recorder import Patches
from . import places
from .journal import RankJournal


class Joins:
    def __init__(self, journal: RankJournal) -> None:
        self._journal = journal

    def install(self, patches: Patches) -> None:
        patches.around(dist.algorithms.join.Join, "__exit__", self._run_out)

    def _run_out(self, original: Callable[..., Any], join: Any, error: Any, *rest: Any) -> Any:
        if error or not private_names.read(join, "_enable"):
            return original(join, error, *rest)
        divides_by_all, zero = True, False
        for joinable in private_names.read(join, "_joinables", ()):
            if isinstance(joinable, DistributedDataParallel):
                divides_by_all &= bool(private_names.read(joinable, "_divide_by_initial_world_size", True))
            zero = zero or hasattr(joinable, "consolidate_state_dict")
        self._journal.write(OutOfInputs(places.here(), divides_by_all, zero))
        result = original(join, error, *rest)
        self._journal.write(JoinEnded())
        return result
