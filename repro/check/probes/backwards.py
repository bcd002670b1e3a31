"""Records what the rank's own samples gave in each backward, before any sync.

One process that is fed the same samples adds up exactly those gradients, so the script need not be able to run on one.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping

import torch

from ...core.events.backward import BackwardRan, Caller, Feed, LossReading
from ...core.trace import Stored
from ...record.recorder import Patches
from . import places
from .collectives import Collectives
from .forwards import Forwards
from .journal import RankJournal
from .loss import Loss
from .parameters import Census
from .sketch import Sketchbook, tensors_in
from .trainer import promised_divisor, running_trainer
from .updates import Updates

# More than any accumulation in use. A script that gets there will never step, and would fill the disk.
MOST_BACKWARDS_A_STEP = 2048
_FRAMEWORKS = ("lightning", "lightning_fabric", "transformers", "accelerate")
_CALLERS = {
    ("lightning", "manual_backward"): Caller.LIGHTNING_MANUAL_BACKWARD,
    ("lightning", "training_step"): Caller.LIGHTNING_TRAINING_STEP,
    ("transformers", "training_step"): Caller.TRAINER_TRAINING_STEP,
}


def _callers() -> tuple[Caller, ...]:
    found = []
    for frame in places.frames():
        package = str(frame.f_globals.get("__name__")).partition(".")[0].replace("pytorch_", "")
        function = frame.f_code.co_name
        if package in _FRAMEWORKS and function.endswith(("backward", "training_step")):
            found.append(_CALLERS.get((package, function), Caller.OTHER_FRAMEWORK))
    return tuple(dict.fromkeys(found))


@dataclass
class _Draft:
    """What is gathered before and during a backward. ``releases`` take our hooks off again."""

    feed: Feed = field(default_factory=Feed)
    carried: Mapping[str, Stored] = field(default_factory=dict)
    held_back: tuple[str, ...] = ()
    own: Sketchbook = field(default_factory=Sketchbook)
    loss: Loss | None = None
    releases: list[Callable[[], None]] = field(default_factory=list)


class Backwards:
    def __init__(
        self, journal: RankJournal, census: Census, forwards: Forwards, collectives: Collectives, updates: Updates
    ) -> None:
        self._journal, self._census = journal, census
        self._forwards, self._collectives, self._updates = forwards, collectives, updates
        self._begun = self._recorded = 0
        self.since_step = 0

    def install(self, patches: Patches) -> None:
        patches.around(torch.autograd, "backward", self._backward)

    def _backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._forwards.in_backward:  # a reentrant checkpoint's own
            return original(tensors, *args, **kwargs)
        self.since_step += 1
        if self.since_step > MOST_BACKWARDS_A_STEP:
            self._journal.park()
        if not self._journal.active:
            return original(tensors, *args, **kwargs)
        self._begun += 1
        self._journal.advance(backwards=self._begun)
        draft = self._prepare(tensors)
        self._forwards.in_backward = True
        try:
            result = original(tensors, *args, **kwargs)
        except Exception as error:
            self._journal.raised(error, final=False)
            raise
        finally:
            self._forwards.in_backward = False
            for release in draft.releases:
                release()
        with self._journal.watching("a backward"):
            self._record(draft)
        return result

    def _prepare(self, tensors: Any) -> _Draft:
        draft = _Draft()
        with self._journal.watching("a backward"):
            draft.feed = self._forwards.take_feed()
            self._census.name_the_rest()
            for module, location in self._forwards.take_outsiders().items():
                self._census.add_outsider(module, location)
            draft.carried = self._census.gradients(zeros=False)
            draft.held_back = tuple(self._census.held_back())
            # Registered now, so that they see what the script's own hooks have made of a gradient.
            for name, member in self._census.members.items():
                if member.parameter.requires_grad:
                    arrived = functools.partial(self._arrived, draft.own, name)
                    draft.releases.append(member.strategy.on_local_gradient(member.parameter, arrived))
        with self._journal.watching("the loss"):
            draft.loss = Loss(list(tensors_in(tensors)))
            draft.releases.append(draft.loss.release)
        return draft

    def _arrived(self, own: Sketchbook, name: str, gradient: Any) -> None:
        try:  # cheaper than entering a context for each parameter
            if gradient is not None:
                own.add(name, gradient)
        except Exception as error:
            self._journal.missed("a backward", error)

    def _record(self, draft: _Draft) -> None:
        own = draft.own.store(self._journal.trace)
        reached = {id(self._census.parameters[name]) for name in own}
        self._recorded += 1
        scale = self._updates.scale
        backward = BackwardRan(
            number=self._recorded,
            location=places.here(),
            own=own,
            after=self._census.gradients(),
            carried=draft.carried,
            loss=draft.loss.reading(scale) if draft.loss else LossReading(coupled=True),
            feed=draft.feed,
            wrappers=self._forwards.spend(reached),
            callers=_callers(),
            optimizers=self._census.optimizers,
            scale=scale,
            collectives=self._collectives.used,
            held_back=draft.held_back,
            promised_divisor=promised_divisor(),
        )
        self._journal.write(backward)
        trainer = running_trainer() if self._recorded == 1 else None
        if trainer:
            self._journal.write(trainer)
        self._collectives.used = {}
        self._updates.backward_ended(backward.number)
        self._journal.advance()
