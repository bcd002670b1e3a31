"""The recorder, extended to a script that it knows nothing about. It joins the probes that each watch one thing."""

from __future__ import annotations

import functools
import inspect
import os
from typing import Any, Callable, Iterable, Mapping

from ...core.events.model import WeightsUsed
from ...core.events.updates import OwnOptimizer, StepBegan
from ...core.trace import Step
from . import accelerator, dropout, framework_warnings, metrics, one_process, places, shards, variables
from .backwards import Backwards
from .buffers import Buffers
from .collectives import Collectives
from .forwards import Forwards
from .joins import Joins
from .journal import RankJournal
from .loaders import Loaders
from .parameters import Parameters
from .pieces import Pieces
from .redeal import Redeal
from .resume.reloads import Reloads
from .schedules import Schedules
from .script_recorder import ScriptRecorder
from .sketch import Sketchbook, is_low_precision
from .tensors import laid_out_like
from .ties import Ties
from .updates import Updates
from .wrapping import Wrapping, watch_the_group

# Following a value slows every operation on it, and what shapes the loss shows in the first steps.
_FOLLOWED_STEPS = 6


def _own_rule(optimizer: Any, held: list[Any]) -> OwnOptimizer | None:
    """torch's own optimizers call no collective, and treat a DTensor as the whole that it stands for."""
    kind = type(optimizer)
    if kind.__module__.startswith("torch.optim."):
        return None
    code = getattr(inspect.unwrap(kind.step), "__code__", None)
    line = code and places.choose([(code.co_filename, code.co_firstlineno)])
    return OwnOptimizer(kind.__name__, line, flat=all(tensor.dim() == 1 for tensor in held))


class Watcher(ScriptRecorder):
    def __init__(self, journal: RankJournal, steps: int, single_process: bool = False) -> None:
        super().__init__(journal, steps, single_process)
        self._registry = Parameters(journal, self)
        self._pieces = Pieces(journal, self._registry)
        self._loaders = Loaders(journal)
        self._forwards = Forwards(journal, self._loaders, self._evaluating)
        self._wrapping = Wrapping(journal, self._registry, self._forwards)
        self._collectives = Collectives(journal, self._forwards)
        self._buffers = Buffers(journal)
        self._ties = Ties(journal)
        self._updates = Updates(journal, self._registry, self._pieces)
        self._backwards = Backwards(
            journal, self._registry, self._pieces, self._forwards, self._collectives, self._updates
        )
        self._reloads = Reloads(journal, self)
        self._redeal: Redeal | None = None
        self._fed: set[str] = set()  # the parameters that have had a gradient
        self._backwards_by_step = [0]  # how many had run after each
        self._evaluated_after = (0, 0)  # so many steps, and loads of weights

    def _install_probes(self) -> None:
        if variables.FIRST_STEP in os.environ:
            dropout.switch_off(self.patches)
        if self._single_process:
            one_process.install(self.patches)
        else:
            watch_the_group(self.patches, self._journal, self._joined)
        for part in (self._wrapping, self._backwards, self._loaders, self._forwards, self._collectives, self._updates):
            part.install(self.patches)
        self._ties.install(self.patches)
        self._reloads.install(self.patches)
        Joins(self._journal).install(self.patches)
        Schedules(self._journal, self._registry).install(self.patches)
        accelerator.install(self._journal, self.patches)
        self._journal.on_finish = self._script_ended
        metrics.install(self._journal, self.patches)
        framework_warnings.install(self._journal, self.patches)

    def store_all(self, tensors: Iterable[tuple[str, Any]]) -> Mapping[str, Any]:
        with self._journal.watching("a parameter or its gradient"):
            return Sketchbook(tensors).store(self.trace)
        return {}

    def gradient_of(self, optimizer: Any, parameter: Any) -> Any:
        return laid_out_like(super().gradient_of(optimizer, parameter), parameter)

    def stepped(self, optimizer: Any, step: Step) -> None:
        self._backwards_by_step.append(self._backwards_by_step[-1] + self._backwards.since_step)
        self._backwards.since_step = 0
        self._registry.has_stepped(optimizer)
        self._journal.advance(steps=self.trace.steps)
        self._collectives.expire()
        self._buffers.expire()
        following = self.trace.steps < _FOLLOWED_STEPS
        self._forwards.follow(self._starved(step) if following else {})
        if following:
            with self._journal.watching("buffers"):
                self._buffers.record([ddp.module for ddp in self._forwards.wrappers] + self._registry.unwrapped_models)
        self._loaders.stepped()
        if self.trace.steps >= self._limit:
            self._stop_watching(optimizer)

    def _stop_watching(self, optimizer: Any) -> None:
        """The job will be ended anyway, so its further steps can be experiments."""
        if variables.FIRST_STEP in os.environ:
            self._journal.park()
        self._loaders.read_the_share()
        training, finish = self._loaders.training, functools.partial(self._loaders.finish, optimizer)
        self._redeal = Redeal(self._journal, training and training.loader, self._collectives, finish)
        if not training or not training.asked:
            self._redeal.start(None, fetches_ahead=False)  # the other ranks wait to hear that
            return
        backwards = self._backwards_by_step[-1] - self._backwards_by_step[training.step]
        # The batch before the latest is a full one.
        self._redeal.start(training.asked[max(0, training.drawn - 2)], fetches_ahead=training.drawn != backwards)

    def _evaluating(self, model: Any) -> None:
        """The weights may have changed since the last step, and there may be no further step to show that."""
        now = self.trace.steps, self._wrapping.loads
        if now != self._evaluated_after and self.trace.steps:
            trained = next((parameter for parameter in model.parameters() if parameter.requires_grad), None)
            if self.knows(trained):
                self._evaluated_after = now
                self._journal.write(WeightsUsed(places.here(), self._weights()))

    def _script_ended(self) -> None:
        self._reloads.script_ended()
        if self.trace.steps:
            self._journal.write(WeightsUsed(None, self._weights(), at_the_end=True))
        self._loaders.read_the_share()

    def _starved(self, step: Step) -> dict[int, str]:
        """The names, by id, of the step's parameters that have had no gradient so far."""
        starved = {}
        for name, gradient in step.gradients.items():
            if gradient and gradient.norm:
                self._fed.add(name)
            elif name not in self._fed and not self._pieces.is_piece(self.parameters[name]):
                member = self._registry.members[name]
                starved[id(member.parameter)] = starved[id(member.strategy.in_forward(member.parameter))] = name
        return starved

    def _build_optimizer(self, original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        super()._build_optimizer(original, optimizer, *args, **kwargs)
        with self._journal.watching("an optimizer"):
            self._registry.add_optimizer(optimizer)

    def _step(self, original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._redeal and self._redeal.running:
            self._backwards.since_step = 0
            closure = kwargs.get("closure", args[0] if args else None)
            return self._redeal.in_place_of_a_step(optimizer, closure, self.gradient_of)
        if self._journal.active and self._registry.held_by(optimizer) and not self._forwards.captures_a_graph():
            return super()._step(original, optimizer, *args, **kwargs)
        result = original(optimizer, *args, **kwargs)
        if not self._journal.active:
            self._backwards.since_step = 0
            if not self._journal.ahead:
                self._count_a_step_without_a_group()
        return result

    def _begin(self, optimizer: Any) -> Step:
        with self._journal.watching("an optimizer"):
            self._registry.name_the_rest()
        step, held = super()._begin(optimizer), self._registry.held_by(optimizer)
        trainable = [parameter for parameter in held if parameter.requires_grad]
        low_precision, by_value = self._pieces.low_precision or any(map(is_low_precision, trainable)), {}
        with self._journal.watching("an optimizer"):
            members = self._registry.members
            low_precision = low_precision or any(
                members[name].layout.low_precision for name in self._registry.names(trainable)
            )
            by_value = dict(self._pieces.store((tensor, self.gradient_of(optimizer, tensor)) for tensor in held))
            self._registry.report_held_back(step.gradients)
            self._ties.step_begins(held)
            self._reloads.step_begins(optimizer)
            if not self.trace.steps:
                shards.record_the_start(self._journal, members)
                if self._single_process or self._collectives.cuts_the_forward:
                    weights = dict(zip(self._registry.names(held), held))
                    gradients = {name: self.gradient_of(optimizer, weight) for name, weight in weights.items()}
                    self._journal.write(self._forwards.first_step.event(weights, gradients))
        began = StepBegan(
            location=places.here(),
            built=self._registry.built_at(optimizer),
            trainable=self._registry.names(trainable),
            low_precision=low_precision,
            pieces=self._registry.names(filter(self._pieces.is_piece, held)),
            by_value=by_value,
            own_optimizer=_own_rule(optimizer, held),
            in_backward=self._forwards.in_backward,
            collectives=self._collectives.used,
            sums=tuple(self._collectives.sums),
        )
        self._journal.write(began)
        return step
