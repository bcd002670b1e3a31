"""Watches the two things that a stage of ``torch.distributed.pipelining`` does to gradients outside ``backward()``.

A zero-bubble schedule computes them with ``autograd.grad``, and every schedule divides them by its micro-batches.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from ...core.events.libraries import DividedTwice, PassedOver
from ...record import private_names
from ...record.leaves import leaves_behind
from ...record.recorder import Patches
from . import places
from .imports import after_import
from .journal import RankJournal
from .parameters import Parameters

_STAGES = "torch.distributed.pipelining.stage"


class Schedules:
    """Only the first step is watched: every step has the same stages, and searching their graphs is slow."""

    def __init__(self, journal: RankJournal, parameters: Parameters) -> None:
        self._journal, self._parameters = journal, parameters
        self._divided_by: dict[int, int] = {}  # by a parameter's id, the number of the stage

    def install(self, patches: Patches) -> None:
        after_import(_STAGES, functools.partial(self._imported, patches))

    def _imported(self, patches: Patches) -> None:
        home = sys.modules[_STAGES]
        if private_names.read(home, "stage_backward_input"):
            patches.around(home, "stage_backward_input", self._split_backward)
        stage = private_names.read(home, "_PipelineStageBase")
        if private_names.read(stage, "scale_grads"):
            patches.around(stage, "scale_grads", self._divide)

    @property
    def _watching(self) -> bool:
        return self._journal.active and not self._journal.trace.steps

    def _split_backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._watching:
            with self._journal.watching("a pipeline's split backward"):
                outputs, gradients, inputs, weights, *rest = args
                weights = list(weights)  # a generator, which torch too reads before the backward
                args = (outputs, gradients, inputs, iter(weights), *rest)
                self._note_unlisted(leaves_behind(output for output in outputs if output is not None), weights)
        return original(*args, **kwargs)

    def _note_unlisted(self, reached: list[Any], listed: list[Any]) -> None:
        """Under FSDP2 the graph has the gathered parameters, and a module may list their shards."""
        self._parameters.name_the_rest()
        unlisted, names = set(map(id, reached)) - set(map(id, listed)), []
        for name, member in self._parameters.members.items():
            gathered = member.strategy.in_forward(member.parameter)
            if gathered is not member.parameter and id(gathered) in unlisted:
                names.append(name)
        if names:
            self._journal.write_once(PassedOver(tuple(names), places.here()))

    def _divide(self, original: Callable[..., Any], stage: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._watching:
            with self._journal.watching("a pipeline's scaling"):
                factor, shared = (*args, *kwargs.values())[0], []
                for parameter in stage.submod.parameters():
                    divided = factor != 1 and parameter.grad is not None
                    if divided and self._divided_by.setdefault(id(parameter), stage.stage_index) != stage.stage_index:
                        shared.append(parameter)
                if shared:
                    self._parameters.name_the_rest()
                    self._journal.write_once(DividedTwice(self._parameters.names(shared), places.here()))
        return original(stage, *args, **kwargs)
