"""The recorder, extended to a script that it knows nothing about. It joins the parts that each watch one thing."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping

import torch
import torch.distributed as dist

from ...core.events.updates import StepBegan
from ...core.trace import Step, Stored
from ...record import private_names
from ...record.recorder import Recorder
from . import places
from .backwards import Backwards
from .buffers import Buffers
from .collectives import Collectives
from .forwards import Forwards
from .handover import Handover
from .joins import Joins
from .journal import RankJournal
from .loaders import Loaders
from .parameters import Census
from .rendezvous import Rendezvous
from .shards import Shards
from .sketch import Sketchbook, is_coarse, sketch
from .ties import Ties
from .updates import Updates
from .wrapping import Wrapping

# A script may fit something small before it starts its ranks.
STEPS_ALONE_PER_STEP = 10
# Following a value slows every operation on it, and what shapes the loss shows in the first steps.
_FOLLOWED_STEPS = 6


class Watcher(Recorder):
    def __init__(self, journal: RankJournal, steps: int) -> None:
        super().__init__(journal.trace)
        self._journal, self._limit = journal, steps
        self._census = Census(journal, self)
        self._loaders = Loaders(journal)
        self._forwards = Forwards(journal, self._loaders)
        self._wrapping = Wrapping(journal, self._census, self._forwards, self._joined)
        self._collectives = Collectives(journal)
        self._buffers = Buffers(journal)
        self._shards = Shards(journal, self._census)
        self._ties = Ties(journal)
        self._updates = Updates(journal, self._census.gradients)
        self._backwards = Backwards(journal, self._census, self._forwards, self._collectives, self._updates)
        self._handover = Handover(journal, self)
        self._fed: set[str] = set()  # the parameters that have had a gradient
        self._steps_alone = 0

    def install(self) -> None:
        if not dist.is_available():
            return
        private_names.on_missing(self._journal.missed)
        super().install()
        self._handover.install(self.patches)
        self.patches.around(torch.optim.Optimizer, "__setstate__", self._build_optimizer)
        for part in (self._wrapping, self._backwards, self._loaders, self._forwards, self._collectives, self._updates):
            part.install(self.patches)
        self._ties.install(self.patches)
        self.patches.around(dist.distributed_c10d, "_new_process_group_helper", Rendezvous(self._journal).form_group)
        Joins(self._journal).install(self.patches)

    def store(self, tensor: Any) -> Stored:
        with self._journal.watching("a parameter or its gradient"):
            return self.trace.store(sketch(tensor))
        return self.trace.store(torch.zeros(0))

    def store_all(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        with self._journal.watching("a parameter or its gradient"):
            return Sketchbook(tensors).store(self.trace)
        return super().store_all(tensors)

    def stepped(self, optimizer: Any, step: Step) -> None:
        self._backwards.since_step = 0
        self._census.has_stepped(optimizer)
        with self._journal.watching("shards"):
            self._shards.stepped(optimizer)
        self._journal.advance(steps=self.trace.steps)
        self._collectives.expire()
        self._buffers.expire()
        following = self.trace.steps < _FOLLOWED_STEPS
        self._forwards.follow(self._starved(step) if following else {})
        if following:
            with self._journal.watching("buffers"):
                self._buffers.record([ddp.module for ddp in self._forwards.wrappers] + self._census.sharded_models)
        self._loaders.stepped()
        if self.trace.steps >= self._limit:
            self._loaders.survey()
            self._loaders.finish(optimizer)

    def _joined(self) -> None:
        self.trace = self._journal.trace

    def _starved(self, step: Step) -> dict[int, str]:
        """The names, by id, of the step's parameters that have had no gradient so far."""
        starved = {}
        for name, gradient in step.gradients.items():
            if gradient and gradient.norm:
                self._fed.add(name)
            elif name not in self._fed:
                member = self._census.members[name]
                starved[id(member.parameter)] = starved[id(member.strategy.in_forward(member.parameter))] = name
        return starved

    def _build_optimizer(self, original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        super()._build_optimizer(original, optimizer, *args, **kwargs)
        with self._journal.watching("an optimizer"):
            self._census.add_optimizer(optimizer)

    def _step(self, original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._journal.active and self._census.held_by(optimizer):
            return super()._step(original, optimizer, *args, **kwargs)
        result = original(optimizer, *args, **kwargs)
        if not self._journal.active:
            self._steps_alone += not self._journal.ahead
            self._backwards.since_step = 0
            if self._steps_alone >= STEPS_ALONE_PER_STEP * self._limit:
                self._journal.park()
        return result

    def _scaler_step(
        self, original: Callable[..., Any], scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        step = functools.partial(super()._scaler_step, original) if self._journal.active else original
        return step(scaler, optimizer, *args, **kwargs)

    def _begin(self, optimizer: Any) -> Step:
        with self._journal.watching("an optimizer"):
            self._census.name_the_rest()
        step, held = super()._begin(optimizer), self._census.held_by(optimizer)
        trainable = [parameter for parameter in held if parameter.requires_grad]
        layouts = []
        with self._journal.watching("an optimizer"):
            members = self._census.members
            layouts = [members[name].layout for name in step.gradients]
            self._census.report_held_back(step.gradients)
            self._ties.step_begins(held)
        began = StepBegan(
            location=places.here(),
            built=self._census.built_at(optimizer),
            trainable=self._census.names(trainable),
            coarse=any(map(is_coarse, trainable)) or any(layout.coarse for layout in layouts),
            sharded=not all(layout.readable for layout in layouts),
            in_backward=self._forwards.in_backward,
            collectives=self._collectives.used,
        )
        self._handover.step_begins(optimizer)
        with self._journal.watching("shards"):
            self._shards.step_begins(optimizer)
        self._journal.write(began)
        return step
