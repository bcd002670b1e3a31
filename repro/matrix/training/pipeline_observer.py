"""The evidence of a pipeline. One ``step()`` of its schedule counts as a backward, as it holds all of them."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.distributed.pipelining import PipelineStage, schedules

from ...core.events.matrix import BackwardEnded, Wrapping
from .observer import Observer


class PipelineObserver(Observer):
    _engines = 0  # calls of autograd that are under way, one inside the other
    _reentered = False

    def install(self) -> None:
        super().install()
        for kind in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
            self.patches.around(kind, "step", self._schedule_step)
        self.patches.around(PipelineStage, "__init__", self._note_stage)
        self.patches.around(torch.autograd, "grad", self._count_engine_call)

    def _note_stage(self, original: Callable[..., None], stage: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        self._stage = module
        original(stage, module, *args, **kwargs)

    @property
    def _sharded_root(self) -> Any:
        return self._stage

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)

    def _count_call(self, module: Any, inputs: Any) -> None:
        self._module_calls += self._engines > 0

    def _count_engine_call(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._reentered |= self._engines > 0
        self._engines += 1
        try:
            return original(*args, **kwargs)
        finally:
            self._engines -= 1

    def _schedule_step(self, original: Callable[..., Any], schedule: Any, *args: Any, **kwargs: Any) -> Any:
        self._schedule, self._module_calls, self._reentered = type(schedule).__name__, 0, False
        result = original(schedule, *args, **kwargs)
        self.trace.write(BackwardEnded(None, "", recomputed=self._module_calls > 0, reentered=self._reentered))
        return result

    def _wrapping(self) -> Wrapping:
        return super()._wrapping() if self._ddp else Wrapping(mesh=(1,))
