"""The registry of parameters: finds the script's models and optimizers, and gives each of their tensors a name."""

from __future__ import annotations

import gc
import platform
import re
import sys
import weakref
from dataclasses import dataclass
from typing import Any, Iterable, Mapping

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ...core.events.model import OutsiderCalled, StackSeen
from ...core.events.sharding import Embedding, Sharded, Sliced, SteppedEarly
from ...core.events.updates import InnerLoopSeen
from ...core.outcome import REHEARSAL
from ...core.trace import Stored
from ...launch.inside import rehearsal
from ...record import strategies
from ...record.recorder import Recorder
from ...record.strategies import Strategy, dtensor
from ...record.strategies.layout import HeldBack, Layout
from . import places, tensors
from .journal import RankJournal
from .sketch import Sketchbook

_PACKAGES = ("torch", "lightning", "pytorch_lightning", "transformers", "accelerate")
_WRAPPERS = re.compile(r"_(fsdp|checkpoint)_wrapped_module\.")  # the user knows a parameter by its name without them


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
        built = issubclass(type(found), torch.nn.Module) and "_modules" in vars(found)
        if built and not isinstance(found, DistributedDataParallel):
            modules.append(found)
    return modules


def _parameters_of(module: Any, stand_ins: Mapping[int, Any]) -> dict[str, Any]:
    """As an optimizer holds them. From its forward to its backward, a module under FSDP holds gathered ones."""
    found = {}
    for name, parameter in module.named_parameters():
        if parameter.is_leaf:  # and no view of FSDP1's flat parameter
            found[_WRAPPERS.sub("", name)] = stand_ins.get(id(parameter), parameter)
    return found


def describe_stack(journal: RankJournal, parameter: Any) -> None:
    versions = {}
    for package in _PACKAGES:
        version = getattr(sys.modules.get(package), "__version__", None)
        if version:
            versions[package] = str(version)
    backend, device = str(dist.get_backend()) if dist.is_initialized() else "", parameter.device.type
    journal.advance(device=device)
    device = REHEARSAL if device == "cpu" and rehearsal.wanted() else device
    journal.write(StackSeen(versions, platform.python_version(), backend, device))


class Parameters:
    """``sizes`` has, by id, how many elements each trainable tensor of an optimizer has between the backwards."""

    def __init__(self, journal: RankJournal, recorder: Recorder) -> None:
        self._journal, self._recorder = journal, recorder
        self._in_ddp: set[int] = set()
        self._have_stepped: set[str | None] = set()  # the lines that built them
        self._inner_loops: set[str | None] = set()
        self._members: dict[str, Member] = {}
        self._sliced: set[str] = set()
        self._sizes_when_built: dict[int, int] = {}
        self.optimizers: weakref.WeakKeyDictionary[Any, _Built] = weakref.WeakKeyDictionary()
        self.sizes: dict[int, int] = {}
        self.unwrapped_models: list[Any] = []

    @property
    def by_name(self) -> Mapping[str, Any]:
        return self._recorder.parameters

    def names(self, parameters: Iterable[Any]) -> tuple[str, ...]:
        return tuple(map(self._recorder.name_of, parameters))

    @property
    def members(self) -> Mapping[str, Member]:
        if len(self._members) < len(self.by_name):
            self._enrol([name for name in self.by_name if name not in self._members])
        return self._members

    def _enrol(self, names: list[str]) -> None:
        spread: dict[Layout, list[str]] = {}
        for name in names:
            parameter = self.by_name[name]
            strategy = strategies.of(parameter)
            member = self._members[name] = Member(parameter, strategy, strategy.layout(parameter))
            if strategy is strategies.DDP:
                self.note_slice(name, parameter)
            else:
                spread.setdefault(member.layout, []).append(name)
        for layout, alike in spread.items():
            copy = layout.copy if layout.readable else ()
            self._journal.write(Sharded(tuple(alike), copy, layout.peers, layout.zeros_for_unused))

    def note_slice(self, name: str, computed_with: Any) -> None:
        if name not in self._sliced and hasattr(computed_with, "placements"):
            self._sliced.add(name)
            self._journal.write(Sliced(name, dtensor.position(computed_with)))

    def gradients(self, zeros: bool = True) -> Mapping[str, Stored]:
        """As they are now."""
        held = {}
        for name, member in self.members.items():
            if member.layout.readable and member.parameter.grad is not None:
                held[name] = member.parameter.grad
        return Sketchbook(held.items()).store(self._journal.trace, zeros)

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
        parameters = _parameters_of(module, strategies.register(list(module.modules())))
        new = self._unnamed(parameters.values())
        if new and all(map(strategies.is_known, new)):
            self._add_model(module, parameters)
            self._journal.write(OutsiderCalled(location, self.names(new)))

    def name_the_rest(self) -> None:
        """Name what the optimizers hold outside DDP."""
        held = [parameter for optimizer in list(self.optimizers) for parameter in self.held_by(optimizer)]
        self._name_after_their_modules(self._unnamed(held))
        self.sizes = {}
        for parameter in held:
            if parameter.requires_grad or parameter.grad is not None:
                self.sizes[id(parameter)] = self._sizes_when_built.get(id(parameter)) or parameter.numel()

    def add_leaves(self, leaves: list[Any]) -> None:
        """Name what a backward reaches, unless it stands in for a parameter that has a name."""
        standing_in = {id(member.strategy.in_forward(member.parameter)) for member in self.members.values()}
        self._name_after_their_modules([leaf for leaf in leaves if id(leaf) not in standing_in])

    def _name_after_their_modules(self, unnamed: list[Any]) -> None:
        """Each after the largest module that owns it."""
        if not unnamed:
            return
        modules = _all_modules()
        stand_ins = strategies.register(modules)
        models = [(module, _parameters_of(module, stand_ins)) for module in modules]
        unnamed = [stand_ins.get(id(parameter), parameter) for parameter in unnamed]
        positions = {id(parameter): position for position, parameter in enumerate(unnamed)}
        waiting = set(positions)

        def precedence(model: tuple[Any, dict[str, Any]]) -> tuple[int, int, int]:
            """Of two with as many, the one with the shorter names is the model, and the other a wrapper round it.

            Stages that are built alike go by their tensors' order, as that of the modules differs between ranks.
            """
            held = model[1]
            first = min((positions.get(id(each), len(unnamed)) for each in held.values()), default=0)
            return -len(held), sum(map(len, held)), first

        for module, parameters in sorted(models, key=precedence):
            owned = set(map(id, parameters.values()))
            if owned & waiting:
                self._add_model(module, parameters)
                self.unwrapped_models.append(module)
                waiting -= owned
        for parameter in unnamed:
            self._recorder.name(parameter, f"tensor{len(self.by_name)}")
        describe_stack(self._journal, unnamed[0])

    def _add_model(self, module: Any, parameters: Mapping[str, Any]) -> None:
        taken = any(self.by_name.get(name, parameter) is not parameter for name, parameter in parameters.items())
        prefix = f"{type(module).__name__}." if taken or self._in_ddp else ""
        for name, parameter in parameters.items():
            self._recorder.name(parameter, prefix + name)
        for path, layer in module.named_modules():
            table = parameters.get(_WRAPPERS.sub("", f"{path}.weight".lstrip(".")))
            if isinstance(layer, torch.nn.Embedding) and table is not None:
                self._journal.write(Embedding(self._recorder.name_of(table)))

    def _unnamed(self, parameters: Iterable[Any]) -> list[Any]:
        return [parameter for parameter in parameters if not self._recorder.knows(parameter)]

    # Optimizers

    def add_optimizer(self, optimizer: Any) -> None:
        location = places.here()
        self.optimizers.setdefault(optimizer, _Built(location, again=location in self._have_stepped))
        for parameter in tensors.held_by(optimizer):
            if not torch.nn.parameter.is_lazy(parameter):
                self._sizes_when_built[id(parameter)] = parameter.numel()

    def built_at(self, optimizer: Any) -> str | None:
        return self.optimizers.get(optimizer, _Built()).location

    def has_stepped(self, optimizer: Any) -> None:
        self._have_stepped.add(self.built_at(optimizer))

    def held_by(self, optimizer: Any) -> list[Any]:
        """Nothing for an inner loop's optimizer: one that is built again and again, for tensors outside DDP."""
        held, built = tensors.held_by(optimizer), self.optimizers.get(optimizer, _Built())
        if not built.again or not self._in_ddp or any(map(self.in_ddp, held)):
            return held
        if built.location not in self._inner_loops:
            self._inner_loops.add(built.location)
            self._journal.write(InnerLoopSeen(built.location))
        return []
