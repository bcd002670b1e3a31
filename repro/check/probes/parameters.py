"""Finds the script's models and optimizers, and names their parameters."""

from __future__ import annotations

import gc
import platform
import sys
import weakref
from dataclasses import dataclass
from typing import Any, Iterable, Mapping

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ...core.events.model import OutsiderCalled, StackSeen
from ...core.events.sharding import Sharded, SteppedEarly
from ...core.events.updates import InnerLoopSeen
from ...core.outcome import REHEARSAL
from ...core.trace import Stored
from ...launch.inside import rehearsal
from ...record import strategies
from ...record.recorder import Recorder
from ...record.strategies import Strategy
from ...record.strategies.layout import HeldBack, Layout
from . import places
from .journal import RankJournal
from .sketch import Sketchbook

_PACKAGES = ("torch", "lightning", "pytorch_lightning", "transformers", "accelerate")


@dataclass(frozen=True)
class _Built:
    """The line that built an optimizer, and whether an earlier one of that line had stepped by then."""

    location: str | None = None
    again: bool = False


@dataclass(frozen=True)
class Member:
    """A parameter that has a name, and how to read it."""

    parameter: Any
    strategy: Strategy
    layout: Layout


def _all_modules() -> list[Any]:
    modules = []
    for found in gc.get_objects():
        built = issubclass(type(found), torch.nn.Module) and hasattr(found, "_modules")
        if built and not isinstance(found, DistributedDataParallel):
            modules.append(found)
    return modules


def _parameters_of(module: Any, stand_ins: Mapping[int, Any]) -> dict[str, Any]:
    """As an optimizer holds them. From its forward to its backward, a module under FSDP holds gathered ones."""
    return {name: stand_ins.get(id(parameter), parameter) for name, parameter in module.named_parameters()}


class Census:
    def __init__(self, journal: RankJournal, recorder: Recorder) -> None:
        self._journal, self._recorder = journal, recorder
        self._optimizers: weakref.WeakKeyDictionary[Any, _Built] = weakref.WeakKeyDictionary()
        self._in_ddp: set[int] = set()
        self._have_stepped: set[str | None] = set()  # the lines that built them
        self._inner_loops: set[str | None] = set()
        self._members: dict[str, Member] = {}
        self.sharded_models: list[Any] = []

    @property
    def parameters(self) -> Mapping[str, Any]:
        return self._recorder.parameters

    def names(self, parameters: Iterable[Any]) -> tuple[str, ...]:
        return tuple(map(self._recorder.name_of, parameters))

    @property
    def members(self) -> Mapping[str, Member]:
        if len(self._members) < len(self.parameters):
            self._enrol([name for name in self.parameters if name not in self._members])
        return self._members

    def _enrol(self, names: list[str]) -> None:
        spread: dict[Layout, list[str]] = {}
        for name in names:
            parameter = self.parameters[name]
            strategy = strategies.of(parameter)
            member = self._members[name] = Member(parameter, strategy, strategy.layout(parameter))
            if strategy is not strategies.DDP:
                spread.setdefault(member.layout, []).append(name)
        for layout, alike in spread.items():
            copy = layout.copy if layout.readable else ()
            self._journal.write(Sharded(tuple(alike), copy, layout.peers, layout.zeros_for_unused))

    def gradients(self, zeros: bool = True) -> Mapping[str, Stored]:
        """As they are now."""
        held = {}
        for name, member in self.members.items():
            gradient = member.strategy.reduced_gradient(member.parameter)
            if gradient is not None:
                held[name] = gradient
        return Sketchbook(held).store(self._journal.trace, zeros)

    def held_back(self) -> dict[str, HeldBack]:
        found = {}
        for name, member in self.members.items():
            how = member.layout.copy and member.strategy.held_back(member.parameter)
            if how:
                found[name] = how
        return found

    def report_held_back(self, stepping: Iterable[str]) -> None:
        held = self.held_back()
        for how in set(held.values()):
            names = tuple(name for name in stepping if held.get(name) is how)
            if names:
                self._journal.write(SteppedEarly(names, reduced=how is HeldBack.FROM_THE_REPLICAS))

    # Models

    def add_wrapped(self, module: Any) -> None:
        self._add_model(module, dict(module.named_parameters()))
        self._in_ddp.update(map(id, module.parameters()))

    def in_ddp(self, parameter: Any) -> bool:
        return id(parameter) in self._in_ddp

    def add_outsider(self, module: Any, location: str | None) -> None:
        """A teacher or a target network gets no broadcast from DDP, and must still be the same on every rank."""
        parameters = _parameters_of(module, strategies.survey(list(module.modules())))
        new = self._unnamed(parameters.values())
        if new and all(map(strategies.is_known, new)):
            self._add_model(module, parameters)
            self._journal.write(OutsiderCalled(location, self.names(new)))

    def name_the_rest(self) -> None:
        """Name what the optimizers hold outside DDP, after the largest module that owns it."""
        unnamed = []
        for optimizer in list(self._optimizers):
            unnamed += self._unnamed(self.held_by(optimizer))
        if not unnamed:
            return
        modules = _all_modules()
        stand_ins = strategies.survey(modules)
        models = [(module, _parameters_of(module, stand_ins)) for module in modules]
        waiting = set(map(id, unnamed))
        for module, parameters in sorted(models, key=lambda pair: -len(pair[1])):
            owned = set(map(id, parameters.values()))
            if owned & waiting:
                self._add_model(module, parameters)
                waiting -= owned
        for parameter in unnamed:
            self._recorder.name(parameter, f"tensor{len(self.parameters)}")
        self.describe_stack(unnamed[0])

    def describe_stack(self, parameter: Any) -> None:
        versions = {}
        for package in _PACKAGES:
            version = getattr(sys.modules.get(package), "__version__", None)
            if version:
                versions[package] = str(version)
        backend, device = str(dist.get_backend()), parameter.device.type
        self._journal.advance(device=device)
        device = REHEARSAL if device == "cpu" and rehearsal.wanted() else device
        self._journal.write(StackSeen(versions, platform.python_version(), backend, device))

    def _add_model(self, module: Any, parameters: Mapping[str, Any]) -> None:
        prefix = f"{type(module).__name__}." if self.parameters else ""
        for name, parameter in parameters.items():
            self._recorder.name(parameter, prefix + name)
        if any(strategies.of(parameter) is not strategies.DDP for parameter in parameters.values()):
            self.sharded_models.append(module)

    def _unnamed(self, parameters: Iterable[Any]) -> list[Any]:
        return [parameter for parameter in parameters if not self._recorder.knows(parameter)]

    # Optimizers

    @property
    def optimizers(self) -> int:
        return len(self._optimizers)

    def add_optimizer(self, optimizer: Any) -> None:
        location = places.here()
        self._optimizers.setdefault(optimizer, _Built(location, again=location in self._have_stepped))

    def built_at(self, optimizer: Any) -> str | None:
        return self._optimizers.get(optimizer, _Built()).location

    def has_stepped(self, optimizer: Any) -> None:
        self._have_stepped.add(self.built_at(optimizer))

    def held_by(self, optimizer: Any) -> list[Any]:
        """Nothing for an inner loop's optimizer: one that is built again and again, for tensors outside DDP."""
        held: list[Any] = []
        for group in optimizer.param_groups:
            held.extend(group["params"])
        built = self._optimizers.get(optimizer, _Built())
        if not built.again or not self._in_ddp or any(map(self.in_ddp, held)):
            return held
        if built.location not in self._inner_loops:
            self._inner_loops.add(built.location)
            self._journal.write(InnerLoopSeen(built.location))
        return []
