"""Watches how the script sets training up: its process group, DDP, and what it does to a model after wrapping it."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ...core.events import Event
from ...core.events.model import CommHookRegistered, Unfrozen, WeightsLoaded, Wrapped
from ...record import private_names
from ...record.recorder import Patches
from . import places
from .forwards import Forwards, Wrapper
from .journal import RankJournal
from .parameters import Parameters, describe_stack
from .rendezvous import Rendezvous


def watch_the_group(patches: Patches, journal: RankJournal, joined: Callable[[], None], fewest: int = 2) -> None:
    """A process becomes a rank when it forms its default process group, of at least the ``fewest`` ranks."""

    def join(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        journal.start_heartbeat()
        result = original(*args, **kwargs)
        if dist.get_world_size() >= fewest:
            journal.join(int(dist.get_rank()), int(dist.get_world_size()))
            joined()
        return result

    # init_device_mesh, from torch 2.2, has a reference of its own.
    for home in (dist, dist.distributed_c10d, sys.modules.get("torch.distributed.device_mesh")):
        if hasattr(home, "init_process_group"):
            patches.around(home, "init_process_group", join)
    patches.around(dist.distributed_c10d, "_new_process_group_helper", Rendezvous(journal).form_group)


class Wrapping:
    """``loads`` counts the calls of ``load_state_dict``."""

    def __init__(self, journal: RankJournal, parameters: Parameters, forwards: Forwards) -> None:
        self._journal, self._parameters, self._forwards = journal, parameters, forwards
        self._groups: list[Any] = []
        self._wraps = self.loads = 0

    def install(self, patches: Patches) -> None:
        patches.around(dist, "destroy_process_group", self._leave)
        patches.around(DistributedDataParallel, "__init__", self._wrap)
        patches.around(torch.nn.Parameter, "__setattr__", self._set_attribute)
        patches.around(torch.nn.Module, "requires_grad_", self._set_trainable)
        for owner, name, event in (
            (DistributedDataParallel, "register_comm_hook", CommHookRegistered),
            (torch.nn.Module, "load_state_dict", WeightsLoaded),
        ):
            patches.around(owner, name, functools.partial(self._mention, event))

    def _leave(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        error = sys.exc_info()[1]
        if isinstance(error, Exception):  # in a finally block: the peers are about to fail too
            self._journal.raised(error, final=False)
        return original(*args, **kwargs)

    def _mention(
        self, event: Callable[[str | None], Event], original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self.loads += event is WeightsLoaded
        self._journal.write(event(places.here()))
        return original(*args, **kwargs)

    def _frozen_in_ddp(self, parameter: Any) -> bool:
        return self._parameters.in_ddp(parameter) and not parameter.requires_grad

    def _set_attribute(self, original: Callable[..., None], parameter: Any, name: str, value: Any) -> None:
        if name == "requires_grad" and value and self._frozen_in_ddp(parameter):
            self._journal.write(Unfrozen(places.here()))
        original(parameter, name, value)

    def _set_trainable(self, original: Callable[..., Any], module: Any, requires_grad: bool = True) -> Any:
        if requires_grad and any(map(self._frozen_in_ddp, module.parameters())):
            self._journal.write(Unfrozen(places.here()))
        return original(module, requires_grad)

    def _wrap(self, original: Callable[..., None], ddp: Any, /, *args: Any, **kwargs: Any) -> None:
        original(ddp, *args, **kwargs)
        if not self._journal.active:
            return
        with self._journal.watching("DistributedDataParallel"):
            # If DDP's reducer holds the last reference to a gloo group, freeing it can deadlock on the GIL.
            self._groups.append(ddp.process_group)
            self._parameters.add_wrapped(ddp.module)
            self._wraps += 1
            self._forwards.wrappers[ddp] = Wrapper(self._wraps, frozenset(map(id, [ddp, *ddp.module.modules()])))
            self._journal.write(self._describe(ddp))
            describe_stack(self._journal, next(ddp.module.parameters()))

    def _describe(self, ddp: Any) -> Wrapped:
        parameters, trainable, ignored = [], [], []
        to_ignore = private_names.read(ddp, "parameters_to_ignore", ())
        for name, parameter in ddp.module.named_parameters():
            parameters.append(parameter)
            if parameter.requires_grad:
                trainable.append(parameter)
            if name in to_ignore:
                ignored.append(parameter)
        # If it delays every all-reduce, DDP leaves its constructor before it has set the options of its reducer.
        reduces = not private_names.read(ddp, "_delay_all_reduce_all_params")
        return Wrapped(
            wrapper=self._wraps,
            location=places.here(),
            parameters=self._parameters.names(parameters),
            trainable=self._parameters.names(trainable),
            ranks=int(dist.get_world_size(ddp.process_group)),
            ignored=self._parameters.names(ignored),
            find_unused=bool(ddp.find_unused_parameters),
            peers=tuple(dist.distributed_c10d._pg_group_ranks.get(ddp.process_group, ())),
            skips_unused=reduces and bool(private_names.read(ddp, "skip_all_reduce_unused_params")),
            python_reducer=reduces and bool(private_names.read(ddp, "_use_python_reducer")),
            delayed=self._parameters.names(private_names.read(ddp, "_delay_all_reduce_params", ())),
        )
