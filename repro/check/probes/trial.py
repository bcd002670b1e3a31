"""A further launch in which every backward gives made-up gradients, to see what the script does with them.

The gradients and the weights are patterns that depend only on a tensor's shape. So nothing of the first launch needs
to be saved, the script's batches and seeds do not matter, and all steps start alike. ``MadeUp`` lists the ways in which
one round differs from the plain ones.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import random
from typing import Any, Callable, Iterable, Mapping

import torch
import torch.distributed as dist

from ...core.events.experiments import MadeUp, TrialEnded, TrialStep
from ...core.trace import Step
from ...record.leaves import leaves_behind
from ...record.recorder import scaler_class
from . import one_process, places
from .journal import RankJournal
from .script_recorder import ScriptRecorder
from .sketch import Sketchbook, tensors_in
from .tensors import held_by, hook_first, laid_out_like, local
from .updates import clip_limit, patch_clipping
from .wrapping import watch_the_group

_GRADIENT_SIZE = 4.0  # of an element: beyond the limit of any clip in use, and far from the end of float16
_WEIGHT_SIZE = 0.02  # a usual one, with which the forward stays finite
_GRADIENT, _SHIFT, _WEIGHT, _UNEVEN = range(4)  # seeds
_RAMPS = {_GRADIENT: (0.25, 1.75), _UNEVEN: (4.0, 0.0)}  # along the rows, so that shards have unequal norms
_COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "all_to_all_single", "broadcast", "gather")


def _pattern(like: Any, seed: int, size: float) -> Any:
    """Made whole and then cut as ``like`` is, so that one process gets the same."""
    whole = torch.randn(like.shape, generator=torch.Generator().manual_seed(seed), device="cpu") * size
    if seed in _RAMPS and like.dim():
        whole *= torch.linspace(*_RAMPS[seed], len(whole), device="cpu").view(-1, *[1] * (like.dim() - 1))
    whole = whole.to(like.device, like.dtype)
    if not hasattr(like, "placements"):
        return whole
    from torch.distributed.tensor import DTensor, Replicate

    mesh = like.device_mesh
    return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim).redistribute(placements=like.placements)


def _numbers(held: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in held.items() if isinstance(value, (int, float))}


class Trial(ScriptRecorder):
    """``plan`` has the kind of each round, and each rank's sign of the shift and stage. One process has none."""

    def __init__(self, journal: RankJournal, steps: int, plan: Mapping[str, Any] | None) -> None:
        super().__init__(journal, steps, single_process=not plan)
        self._plan = plan or {}
        self._built: list[Any] = []
        self._starts: dict[int, tuple[Any, ...]] = {}  # by the id of the optimizer
        self._first: tuple[str, ...] | None = None  # what the first step trained
        self._rounds = self._backwards = self._depth = 0
        self._fed: set[int] = set()
        self._kind, self._silent = MadeUp.PLAIN, True
        self._scale = 1.0
        self._limits: list[tuple[str | None, float]] = []
        self._edit: str | None = None

    def _install_probes(self) -> None:
        self.patches.around(torch.autograd, "backward", self._backward)
        patch_clipping(self.patches, self._clip)
        if scaler_class():
            self.patches.around(scaler_class(), "scale", self._scaled)
        for name in filter(vars(dist).__contains__, _COLLECTIVES):
            self.patches.around(dist, name, self._communicate)
        if self._plan:
            watch_the_group(self.patches, self._journal, self._joined)
        else:
            one_process.install(self.patches)
        for name in ("mul_", "div_", "__imul__", "__itruediv__"):
            self.patches.around(torch.Tensor, name, self._in_place)

    def store_all(self, tensors: Iterable[tuple[str, Any]]) -> Mapping[str, Any]:
        return Sketchbook(tensors).store(self.trace)

    def gradient_of(self, optimizer: Any, parameter: Any) -> Any:
        return laid_out_like(super().gradient_of(optimizer, parameter), parameter)

    def _build_optimizer(self, original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        super()._build_optimizer(original, optimizer, *args, **kwargs)
        if not any(optimizer is built for built in self._built):  # loading a state comes here too
            self._built.append(optimizer)

    def _step(self, original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        step = functools.partial(super()._step, original) if self._journal.active else original
        return step(optimizer, *args, **kwargs)

    # From the backward to the step

    def _scaled(self, original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        self._scale = float(scaler.get_scale())
        return result

    def _backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._journal.active:
            return original(tensors, *args, **kwargs)
        if not self._depth:
            self._backwards += 1
            kinds = self._plan.get("rounds", ())
            self._kind = MadeUp[kinds[self._rounds]] if self._rounds < len(kinds) else MadeUp.PLAIN
            self._edit = None
            self._journal.advance()
        with contextlib.ExitStack() as hooks:
            for leaf in leaves_behind(tensors_in(tensors)):
                hooks.callback(hook_first(leaf, functools.partial(self._made_up, leaf)))
            self._depth += 1
            result = original(tensors, *args, **kwargs)
            self._depth -= 1
        if not self._depth:
            self._fill(tensor for optimizer in self._built for tensor in held_by(optimizer))
        return result

    def _made_up(self, leaf: Any, gradient: Any) -> Any:
        """Once in a step, since one process may accumulate over another number of micro-batches."""
        if gradient is None or local(gradient).is_sparse or id(leaf) in self._fed:
            return None if gradient is None else gradient * 0
        self._fed.add(id(leaf))
        size = _GRADIENT_SIZE * self._scale
        if self._kind is MadeUp.UNEVEN:  # copies have one shape, and so stay alike
            size *= random.Random(str(gradient.shape)).uniform(0.2, 5) * (1 + self._plan["stages"][dist.get_rank()])
            return _pattern(gradient, _UNEVEN, size)
        made_up = _pattern(gradient, _GRADIENT, size)
        if self._kind is MadeUp.SHIFTED:
            return made_up + _pattern(gradient, _SHIFT, size) * self._plan["shifts"][dist.get_rank()]
        return made_up

    @staticmethod
    def _fill(weights: Iterable[Any]) -> None:
        for weight in weights:
            if weight.is_floating_point() and (weight.requires_grad or weight.grad is not None):
                local(weight).data.copy_(local(_pattern(weight, _WEIGHT, _WEIGHT_SIZE)))

    def _clip(self, original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        self._limits.append((places.here(), clip_limit(args, kwargs)))
        return original(parameters, *args, **kwargs)

    def _in_place(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._depth and not self._stepping and places.called_by_user(2):
            self._edit = places.here()
        return original(*args, **kwargs)

    # The step

    def _communicate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._silent &= not self._stepping
        return original(*args, **kwargs)

    def _rewind(self, optimizer: Any) -> None:
        """To where it was before its first step, at its full learning rate."""
        groups = optimizer.param_groups
        if id(optimizer) not in self._starts:
            state = {id(held): copy.deepcopy(kept) for held, kept in optimizer.state.items()}
            self._starts[id(optimizer)] = state, _numbers(vars(optimizer)), list(map(_numbers, groups))
        state, attributes, settings = self._starts[id(optimizer)]
        vars(optimizer).update(attributes)
        for group, first in zip(groups, settings):
            group.update(first)
            if "initial_lr" in group:
                group["lr"] = group["initial_lr"]
        for held in list(optimizer.state):
            if id(held) in state:
                optimizer.state[held] = copy.deepcopy(state[id(held)])
            else:
                del optimizer.state[held]

    def _begin(self, optimizer: Any) -> Step:
        held = held_by(optimizer)
        self._rewind(optimizer)
        self._fill(held)
        step = super()._begin(optimizer)
        gradients = (self.gradient_of(optimizer, tensor) for tensor in held)
        norms = tuple(0.0 if each is None else float(local(each).float().norm()) for each in gradients)
        if not step.skipped and all(map(math.isfinite, norms)):
            self._first = self._first or tuple(step.gradients)
            self._rounds += self._first == tuple(step.gradients)
        self._journal.write(TrialStep(self._kind, self._backwards, norms, tuple(self._limits), self._edit))
        self._backwards, self._fed, self._limits = 0, set(), []
        for tensor in held if self._kind is MadeUp.HALVED else ():
            if tensor.grad is not None:
                local(tensor.grad).view(-1)[: local(tensor.grad).numel() // 2] = 0
        return step

    def stepped(self, optimizer: Any, step: Step) -> None:
        flats = zip(step.gradients, (local(tensor).detach().reshape(-1) for tensor in held_by(optimizer)))
        halves = self.store_all((name, flat[len(flat) // 2 :]) for name, flat in flats)
        self._journal.write(TrialEnded(halves, self._silent))
        self._journal.advance(steps=self.trace.steps)
        if self.trace.steps >= self._limit:
            self._journal.park()
