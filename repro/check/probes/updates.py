"""Watches what happens between a backward and the next: scaling, clipping and the learning rate's schedule."""

from __future__ import annotations

import itertools
from typing import Any, Callable

import torch
from torch.optim import lr_scheduler

from ...core.events.updates import Clipped, SchedulerStepped
from ...record import private_names
from ...record.recorder import Patches, scaler_class
from . import places
from .journal import RankJournal
from .parameters import Parameters
from .pieces import Pieces

_FARTHEST = 200_000  # positions of a schedule that are searched for its end
_FRAMES_TO_A_CONSTRUCTOR = 6  # ours, and those through which a scheduler takes its first step


def _end_of(scheduler: Any) -> int | None:
    """The position at which a schedule has run its course, if it has one."""
    in_turn = isinstance(scheduler, lr_scheduler.SequentialLR)
    if in_turn or isinstance(scheduler, lr_scheduler.ChainedScheduler):
        parts = private_names.read(scheduler, "_schedulers")
        milestones = private_names.read(scheduler, "_milestones") if in_turn else None
        last = _end_of(parts[-1]) if parts else None
        return last and last + int((milestones or [0])[-1])
    for name in ("T_max", "total_steps"):
        if hasattr(scheduler, name):
            return int(getattr(scheduler, name))
    falls = getattr(scheduler, "end_factor", 0) < getattr(scheduler, "start_factor", 0) or hasattr(scheduler, "power")
    if falls and hasattr(scheduler, "total_iters"):
        return int(scheduler.total_iters)
    if isinstance(scheduler, lr_scheduler.LambdaLR):
        factor, peak = scheduler.lr_lambdas[0], 0.0
        for position in range(_FARTHEST):
            try:
                now = float(factor(position))
            except Exception:  # the script's function need not be defined beyond its own run
                return None
            if peak and now <= 0:
                return position
            peak = max(peak, now)
    return None


def patch_clipping(patches: Patches, wrapper: Callable[..., Any]) -> None:
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        for home in (torch.nn.utils, torch.nn.utils.clip_grad):
            patches.around(home, name, wrapper)
    if hasattr(torch.nn.utils, "clip_grads_with_norm_"):  # from torch 2.6; accelerate and torchtitan clip with it
        patches.around(torch.nn.utils, "clip_grads_with_norm_", wrapper)


def clip_limit(args: Any, kwargs: Any) -> float:
    """From the arguments after the parameters."""
    return float(args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value")))


class Updates:
    def __init__(self, journal: RankJournal, parameters: Parameters, pieces: Pieces) -> None:
        self._journal, self._parameters, self._pieces = journal, parameters, pieces
        self._depth = 0
        self._backward = 0
        self._ends: dict[int, int | None] = {}
        self._last = (0, 0)
        self._scale_read = False
        self._clipped = False
        self._scaled = 1.0
        self.scale = 1.0  # of the loss that is about to be differentiated

    def install(self, patches: Patches) -> None:
        patch_clipping(patches, self._clip)
        if scaler_class():
            patches.around(scaler_class(), "scale", self._scale)
            patches.around(scaler_class(), "unscale_", self._unscale)
            patches.around(scaler_class(), "get_scale", self._get_scale)
        base = getattr(lr_scheduler, "LRScheduler", None) or lr_scheduler._LRScheduler
        kinds = {kind for kind in vars(lr_scheduler).values() if isinstance(kind, type) and "step" in vars(kind)}
        for kind in kinds | {base}:
            patches.around(kind, "step", self._schedule)

    def backward_ended(self, number: int) -> None:
        self._backward = number
        self._scaled, self.scale, self._clipped = self.scale, 1.0, False

    def _scale(self, original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        self.scale = float(scaler.get_scale())
        return result

    def _unscale(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._scaled = 1.0
        return original(*args, **kwargs)

    def _get_scale(self, original: Callable[..., Any], scaler: Any) -> Any:
        self._scale_read = self._scale_read or places.called_by_user(2)
        return original(scaler)

    def _clip(self, original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if self._journal.active:
            with self._journal.watching("gradient clipping"):
                clip = Clipped(
                    after=self._backward,
                    location=places.here(),
                    limit=clip_limit(args, kwargs),
                    scale=self._scaled,
                    scale_read=self._scale_read,
                    gradients=None if self._clipped else self._parameters.gradients(),
                    by_value={} if self._clipped else self._pieces.gradients(),
                    by_the_script=places.is_users(places.caller()),
                    given_norm=getattr(original, "__name__", "") == "clip_grads_with_norm_",
                )
                self._journal.write(clip)
                self._clipped = True
        return original(parameters, *args, **kwargs)

    def _schedule(self, original: Callable[..., Any], scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        nearest = itertools.islice(places.frames(), _FRAMES_TO_A_CONSTRUCTOR)
        building = any(frame.f_code.co_name == "__init__" for frame in nearest)
        if self._journal.active and not self._depth and not building:
            with self._journal.watching("the scheduler"):
                position = int(getattr(scheduler, "last_epoch", 0)) + 1
                self._journal.write(SchedulerStepped(id(scheduler), places.here(), position, self._end(scheduler)))
        self._depth += 1
        try:
            return original(scheduler, *args, **kwargs)
        finally:
            self._depth -= 1

    def _end(self, scheduler: Any) -> int | None:
        """Searched only for a scheduler that is stepped twice with no update between."""
        key, steps = id(scheduler), self._journal.trace.steps
        if self._last == (key, steps) and key not in self._ends:
            self._ends[key] = _end_of(scheduler)
        self._last = (key, steps)
        return self._ends.get(key)
