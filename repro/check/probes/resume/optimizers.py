"""Reads an optimizer as it is: its weights, its state, the settings of its groups, and its schedulers."""

from __future__ import annotations

import contextlib
import copy
import warnings
import weakref
from types import SimpleNamespace
from typing import Any, Callable, Iterator, Mapping

import torch
from torch.optim import lr_scheduler

from ....core.events.resume import OptimizerState, Schedule
from ....record.recorder import Patches
from ..journal import RankJournal
from ..sketch import Sketchbook
from ..tensors import held_by, local

# The first has been the base class since torch 2.0. The last three do not call its constructor.
_SCHEDULERS = ("LRScheduler", "_LRScheduler", "ReduceLROnPlateau", "SequentialLR", "ChainedScheduler")
_FORECAST_STEPS = 1000  # past most warm-ups and first milestones, in a few milliseconds
_OF_SCHEDULERS_ONLY = ("initial_lr",)  # they have their own copy of it


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _numbers(f"{name}[{index}]", item)
    elif isinstance(value, torch.Tensor) and value.numel() == 1:
        yield name, float(local(value))
    elif isinstance(value, (int, float)) and not isinstance(value, bool):
        yield name, float(value)


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}


def _state(optimizer: Any, names: Mapping[int, str]) -> Iterator[tuple[str, Any]]:
    """A wrapper, such as ZeRO's or SAM's, leaves the state to an optimizer within it."""
    within = [inner for inner in vars(optimizer).values() if isinstance(inner, torch.optim.Optimizer)]
    for each in (optimizer, *within):
        for weight, state in list(each.state.items()):
            for key, value in state.items() if id(weight) in names and isinstance(state, Mapping) else ():
                if isinstance(value, (int, float)):
                    value = torch.tensor(float(value), device="cpu")
                if isinstance(value, torch.Tensor):
                    yield f"{names[id(weight)]}: {key}", local(value)


def _parts(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler, "_schedulers", ()))


def _detached(scheduler: Any, optimizer: Any) -> Any:
    """A copy that drives another optimizer. A deep copy would take along the model of a bound method."""
    twin = copy.copy(scheduler)
    twin.optimizer = optimizer
    if _parts(scheduler):
        twin._schedulers = [_detached(part, optimizer) for part in _parts(scheduler)]
    return twin


def _forecast(scheduler: Any) -> tuple[float, ...]:
    """Empty for a scheduler of the script's, whose step may do anything, and for one that needs a metric."""
    if not all(type(each).__module__.startswith("torch.") for each in (scheduler, *_parts(scheduler))):
        return ()
    groups = [{**_settings(group), "lr": float(group["lr"])} for group in scheduler.optimizer.param_groups]
    twin, rates = _detached(scheduler, SimpleNamespace(param_groups=groups, step=None)), []
    with warnings.catch_warnings(), contextlib.suppress(Exception):  # some raise at their end
        warnings.simplefilter("ignore")
        for _ in range(_FORECAST_STEPS):
            twin.step()
            rates.append(sum(float(group["lr"]) for group in groups))
    return tuple(rates)


class Optimizers:
    def __init__(self, journal: RankJournal) -> None:
        self._journal = journal
        self._schedulers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._numbers: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()
        self._count = 0

    def install(self, patches: Patches) -> None:
        for name in filter(vars(lr_scheduler).__contains__, _SCHEDULERS):
            patches.around(getattr(lr_scheduler, name), "__init__", self._build_scheduler)

    def _build_scheduler(self, original: Callable[..., None], scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        self._schedulers[id(scheduler)] = scheduler

    def number(self, optimizer: Any) -> int:
        """DeepSpeed steps one optimizer for each group in turn, and each counts as an optimizer of its own."""
        known, first = self._numbers.setdefault(optimizer, {}), id(next(iter(held_by(optimizer)), None))
        if first not in known:
            known[first] = self._count = self._count + 1
        return known[first]

    def read_all(self, names: Mapping[int, str]) -> tuple[OptimizerState, ...]:
        """Of those that have stepped."""
        return tuple(self.read(optimizer, names) for optimizer in list(self._numbers))

    def read(self, optimizer: Any, names: Mapping[int, str], forecast: bool = False) -> OptimizerState:
        """``names`` has those of the weights that belong to a model, by id."""
        weights = named_weights(optimizer, names)
        settings: dict[str, float] = {}
        for index, group in enumerate(optimizer.param_groups):
            for key, value in _settings(group).items():
                if key not in _OF_SCHEDULERS_ONLY:
                    settings.update((f"{name} of group {index}", number) for name, number in _numbers(key, value))
        state = _state(optimizer, {id(weight): name for name, weight in weights.items()})
        return OptimizerState(
            number=self.number(optimizer),
            weights=Sketchbook((name, local(weight)) for name, weight in weights.items()).store(self._journal.trace),
            state=Sketchbook(state).store(self._journal.trace),
            settings=settings,
            schedules=tuple(self._schedules(optimizer, forecast)),
        )

    def _schedules(self, optimizer: Any, forecast: bool) -> Iterator[Schedule]:
        # On torch 1, not every scheduler has the attribute.
        built = [each for each in self._schedulers.values() if hasattr(each, "optimizer")]
        driving = [each for each in built if each.optimizer.param_groups is optimizer.param_groups]
        parts = {id(part) for scheduler in driving for part in _parts(scheduler)}
        for scheduler in driving:
            if id(scheduler) not in parts:
                numbers: dict[str, float] = {}
                for name, value in vars(scheduler).items():
                    numbers.update(() if name.startswith("_") else _numbers(name, value))
                yield Schedule(type(scheduler).__name__, numbers, _forecast(scheduler) if forecast else ())


def named_weights(optimizer: Any, names: Mapping[int, str]) -> dict[str, Any]:
    weights: dict[str, Any] = {}
    for index, weight in enumerate(held_by(optimizer)):
        name = names.get(id(weight), f"the optimizer's tensor {index}")
        while name in weights:  # of another model
            name += "'"
        weights[name] = weight
    return weights
