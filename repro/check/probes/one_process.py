"""The script in one process, whose backwards give the mean of what the ranks' gave in the first run.

Its hooks, its scaling and its clipping then make of that gradient what one process would hand the optimizer. The
script's own batches do not matter, so its loaders, seeds and dropout need not be made to repeat.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from pathlib import Path
from typing import Any, Callable, NoReturn

import torch
import torch.distributed as dist

from ...core.events.backward import LossReading
from ...core.events.reference import SteppedAlone
from ...core.trace import Step
from ...record.recorder import Recorder
from . import places, variables
from .compiling import run_eagerly
from .imports import after_import
from .journal import RankJournal
from .loss import Loss
from .samples import Samples, Trained, held_by, hook_first, local
from .sketch import Sketchbook, tensors_in

_IN_PLACE = ("mul_", "div_", "clamp_", "clip_", "add_", "sub_", "copy_", "__imul__", "__itruediv__")
_COUNT_OF_RANKS = re.compile(r"world|(n|num)_?(procs?|processes|gpus?|ranks|replicas)$", re.IGNORECASE)
_LAUNCHERS = {
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}


def _leave() -> NoReturn:
    """The steps that are missing tell the controller that there is no reference."""
    os._exit(0)


def _on_one_device(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **{**kwargs, "devices": 1, "num_nodes": 1})


def _spawn_one(original: Callable[..., Any], fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **more: Any) -> Any:
    """Scripts pass the number of processes on to each, as their world size."""
    told = tuple(1 if type(argument) is int and argument == nprocs else argument for argument in args)
    return original(fn, told, 1, *rest, **more)


def _join_alone(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = {**dict(zip(("backend", "init_method", "timeout", "world_size", "rank"), args)), **kwargs}
    if given.get("world_size", -1) > 1 or int(os.environ.get("RANK", 0)):
        _leave()
    variables.make_a_world_of_one()
    return original(*args, **kwargs)


def _still_counts(world: int) -> bool:
    """Whether the script has its number of ranks from elsewhere, and so would divide by it although it is alone."""
    for frame in places.frames():
        if places.choose_among([frame]):
            for name, value in [*frame.f_globals.items(), *frame.f_locals.items()]:
                if type(value) is int and value == world and _COUNT_OF_RANKS.search(str(name)):
                    return True
        if frame.f_code.co_name == "<module>":
            break
    return False


class Alone(Recorder):
    def __init__(self, journal: RankJournal, first_run: str, steps: int) -> None:
        super().__init__(journal.trace)
        self._journal, self._samples, self._trained = journal, Samples(Path(first_run)), Trained()
        self._waiting = [number for number in self._samples.steps() if number <= steps]
        self._losses: list[LossReading] = []
        self._in_backward = False
        self._edit: str | None = None
        self._totals: dict[int, Any] = {}

    def install(self) -> None:
        super().install()
        self._trained.install(self.patches)
        self.patches.around(torch.autograd, "backward", self._backward)
        self.patches.around(torch.multiprocessing, "spawn", _spawn_one)
        for home in (dist, dist.distributed_c10d):
            self.patches.around(home, "init_process_group", _join_alone)
        for name in _IN_PLACE:
            self.patches.around(torch.Tensor, name, self._in_place)
        if hasattr(torch, "compile"):
            self.patches.around(torch, "compile", run_eagerly)
        for module, launcher in _LAUNCHERS.items():
            after_import(module, functools.partial(self._patch_launcher, module, launcher))

    def _patch_launcher(self, module: str, launcher: str) -> None:
        self.patches.around(getattr(sys.modules[module], launcher), "__init__", _on_one_device)

    def _in_place(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._in_backward and places.called_by_user(2):
            self._edit = places.here()
        return original(*args, **kwargs)

    def _backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward:
            return original(tensors, *args, **kwargs)
        step, number = self._waiting[0], len(self._losses) + 1
        if number > self._samples.backwards(step) or _still_counts(self._samples.world):
            _leave()
        parameters, scale = self._trained.parameters(), self._trained.take_scale()
        given = {position: scale * mean for position, mean in self._samples.mean_gradients(step, number).items()}
        waiting, loss = dict(given), Loss(list(tensors_in(tensors)))
        with contextlib.ExitStack() as hooks:
            hooks.callback(loss.release)
            for position, parameter in enumerate(parameters):
                if parameter.requires_grad and not hasattr(parameter, "to_local"):
                    hooks.callback(hook_first(parameter, functools.partial(self._replace, waiting, position)))
            self._in_backward = True
            result = original(tensors, *args, **kwargs)
            self._in_backward = False
        for position, gradient in waiting.items():
            self._give(parameters[position], position, gradient)
        self._samples.restore_weights(step, parameters)
        self._samples.restore_random_state(step, number)
        self._losses.append(loss.reading(scale))
        self._edit = None
        return result

    def _replace(self, waiting: dict[int, Any], position: int, gradient: Any) -> Any:
        """A reentrant checkpoint can bring a gradient in parts. The first then stands for all."""
        return waiting.pop(position).to(gradient).view_as(gradient) if position in waiting else gradient * 0

    def _give(self, parameter: Any, position: int, gradient: Any) -> None:
        """To a parameter that this process's batch did not reach, or whose gradient comes through its strategy."""
        if not hasattr(parameter, "to_local"):
            gradient = gradient.to(parameter)
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
            return
        self._totals[position] = self._totals.get(position, 0) + gradient
        if parameter.grad is not None:
            local(parameter.grad).copy_(self._totals[position])

    def _step(self, original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._journal.join(0, 1)
        self.trace = self._journal.trace
        return super()._step(original, optimizer, *args, **kwargs)

    def _scaler_step(
        self, original: Callable[..., Any], scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._journal.join(0, 1)
        self.trace = self._journal.trace
        return super()._scaler_step(original, scaler, optimizer, *args, **kwargs)

    def store_all(self, tensors: Any) -> Any:
        return Sketchbook(tensors).store(self.trace)

    def _begin(self, optimizer: Any) -> Step:
        number, parameters = self._waiting.pop(0), self._trained.parameters()
        names = self._samples.names(number)
        if len(self._losses) != self._samples.backwards(number) or len(names) != len(parameters):
            _leave()
        for parameter, name in zip(parameters, names):
            if name:
                self.name(parameter, name)
        step = super()._begin(optimizer)
        self._journal.write(SteppedAlone(number, step.gradients, tuple(self._losses), self._edit))
        self._losses = []
        stepping = set(map(id, held_by(optimizer)))
        self._totals = {at: total for at, total in self._totals.items() if id(parameters[at]) not in stepping}
        return step

    def stepped(self, optimizer: Any, step: Step) -> None:
        self._journal.advance(steps=self.trace.steps)
        if not self._waiting:
            self._journal.park()
