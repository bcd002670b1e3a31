"""Records what the rank's own samples gave in each backward, before any hook of the script's and any sync.

One process that is fed the same samples adds up exactly those gradients, so the script need not be able to run on one.
"""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping

import torch

from ...core.events.backward import BackwardRan, Caller, Feed, GradientHooked, LossReading, SparseGradient
from ...core.trace import Stored
from ...record.recorder import Patches
from . import places, stages
from .collectives import Collectives
from .forwards import Forwards
from .journal import RankJournal
from .loss import Loss
from .parameters import Member, Parameters
from .pieces import Pieces
from .sketch import Sketchbook, tensors_in
from .tensors import hook_first, laid_out_like, lines_of_hooks, local
from .trainer import promised_divisor, running_trainer
from .updates import Updates

# More than any accumulation in use. A script that gets there will never step, and would fill the disk.
MOST_BACKWARDS_A_STEP = 2048
_FIRST_STEPS = 3  # for the probes that cost a second backward or a search of the graph. Their faults show at once.
_FRAMEWORKS = ("lightning", "lightning_fabric", "transformers", "accelerate", "deepspeed")
_CALLERS = {
    ("lightning", "manual_backward"): Caller.LIGHTNING_MANUAL_BACKWARD,
    ("lightning", "training_step"): Caller.LIGHTNING_TRAINING_STEP,
    ("transformers", "training_step"): Caller.TRAINER_TRAINING_STEP,
}


def _callers() -> tuple[Caller, ...]:
    found = []
    for frame in places.frames():
        function = frame.f_code.co_name
        if function.endswith(("backward", "training_step")):
            package = str(frame.f_globals.get("__name__")).partition(".")[0].replace("pytorch_", "")
            if package in _FRAMEWORKS:
                found.append(_CALLERS.get((package, function), Caller.OTHER_FRAMEWORK))
    return tuple(dict.fromkeys(found))


@dataclass
class _Draft:
    """What is gathered before and during a backward. ``hooked`` are the names that are recorded already or will be."""

    feed: Feed = field(default_factory=Feed)
    carried: Mapping[str, Stored] = field(default_factory=dict)
    held_back: tuple[str, ...] = ()
    own: Sketchbook = field(default_factory=Sketchbook)
    own_by_value: Sketchbook = field(default_factory=Sketchbook)
    weights: Sketchbook = field(default_factory=Sketchbook)
    loss: Loss | None = None
    hooked: set[str] = field(default_factory=set)
    releases: list[Callable[[], None]] = field(default_factory=list)


class Backwards:
    def __init__(
        self,
        journal: RankJournal,
        parameters: Parameters,
        pieces: Pieces,
        forwards: Forwards,
        collectives: Collectives,
        updates: Updates,
    ) -> None:
        self._journal, self._parameters, self._pieces = journal, parameters, pieces
        self._forwards, self._collectives, self._updates = forwards, collectives, updates
        self._draft = _Draft()
        self._sparse: set[str] = set()
        self._script_hooks: set[str] = set()
        self._begun = self._recorded = 0
        self.since_step = 0

    def install(self, patches: Patches) -> None:
        patches.around(torch.autograd, "backward", self._backward)

    def _backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._forwards.in_backward:  # a reentrant checkpoint's own, whose graph did not exist before
            with self._journal.watching("a backward"):
                self._pieces.look_behind(tensors_in(tensors))
                self._hook_the_leaves(self._draft)
            return original(tensors, *args, **kwargs)
        self.since_step += 1
        if self.since_step > MOST_BACKWARDS_A_STEP:
            self._journal.park()
        if not self._journal.active or self._forwards.captures_a_graph():
            return original(tensors, *args, **kwargs)
        self._begun += 1
        self._journal.advance(backwards=self._begun)
        draft = self._draft = self._prepare(list(tensors_in(tensors)), args[0] if args else kwargs.get("grad_tensors"))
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

    def _prepare(self, roots: list[Any], incoming: Any) -> _Draft:
        draft = _Draft()
        with self._journal.watching("a backward"):
            draft.feed = self._forwards.take_feed()
            self._parameters.name_the_rest()
            self._pieces.look_behind(roots)
            for module, location in self._forwards.take_outsiders().items():
                self._parameters.add_outsider(module, location)
            draft.carried = self._parameters.gradients(zeros=False)
            draft.held_back = tuple(self._parameters.held_back())
            if self._sparse and self._journal.trace.steps < _FIRST_STEPS:
                self._differentiate_without_the_sync(draft, roots, incoming)
            self._hook_the_leaves(draft)
            if self._journal.trace.steps < _FIRST_STEPS and self._collectives.sends:
                draft.releases += stages.watch(self._journal, roots, incoming)
        with self._journal.watching("the loss"):
            draft.loss = Loss(roots)
            draft.releases.append(draft.loss.release)
        return draft

    def _hook_the_leaves(self, draft: _Draft) -> None:
        members = self._parameters.members
        if len(draft.hooked) == len(members):
            return
        for name, member in members.items():
            if name not in draft.hooked:
                draft.hooked.add(name)
                leaf = member.strategy.in_forward(member.parameter)
                if leaf is not None and leaf.requires_grad:
                    self._note_script_hooks(name, leaf)
                    draft.releases.append(hook_first(leaf, functools.partial(self._arrived, draft, name, member, leaf)))

    def _note_script_hooks(self, name: str, leaf: Any) -> None:
        if leaf._backward_hooks and name not in self._script_hooks:
            for line in lines_of_hooks(leaf)[:1]:
                self._script_hooks.add(name)
                self._journal.write(GradientHooked(name, line))

    def _arrived(self, draft: _Draft, name: str, member: Member, leaf: Any, gradient: Any) -> None:
        try:  # cheaper than entering a context for each parameter
            if gradient is None:
                return
            stands_in = self._pieces.stand_for(name, member, leaf)
            if stands_in and local(gradient).shape != local(leaf).shape:
                gradient = laid_out_like(gradient, leaf)
            draft.own.add(name, gradient)
            if local(gradient).is_sparse and name not in self._sparse:
                self._sparse.add(name)
                self._journal.write(SparseGradient(name))
            if stands_in:
                draft.own_by_value.add(name, self._pieces.project(self._pieces.trained_part(gradient, leaf), leaf))
                if name not in draft.weights:
                    draft.weights.add(name, leaf)
        except Exception as error:
            self._journal.missed("a backward", error)

    def _differentiate_without_the_sync(self, draft: _Draft, roots: list[Any], incoming: Any) -> None:
        """A sparse gradient is a view of the gradient that it was made from, and DDP divides it in place.

        So a dense gradient may be wrong before any hook sees it. ``torch.autograd.grad`` does not run the reducer.
        """
        dense = {}
        for name, member in self._parameters.members.items():
            plain = name not in self._sparse and name not in self._script_hooks
            if plain and member.parameter.requires_grad and self._parameters.in_ddp(member.parameter):
                dense[name] = member.parameter
        with contextlib.suppress(RuntimeError):  # a reentrant checkpoint allows no such call
            found = torch.autograd.grad(roots, list(dense.values()), incoming, retain_graph=True, allow_unused=True)
            for name, gradient in zip(dense, found):
                if gradient is not None:
                    draft.own.add(name, gradient)
                    draft.hooked.add(name)

    def _record(self, draft: _Draft) -> None:
        if torch.cuda.is_initialized():  # after set_is_last_backward(False), FSDP2 still reduces on another stream
            torch.cuda.synchronize()
        trace, scale = self._journal.trace, self._updates.scale
        own = draft.own.store(trace)
        self._recorded += 1
        backward = BackwardRan(
            number=self._recorded,
            location=places.here(),
            own=own,
            after=self._parameters.gradients(),
            carried=draft.carried,
            own_by_value=draft.own_by_value.store(trace),
            after_by_value=self._pieces.gradients(),
            weights=draft.weights.store(trace),
            loss=draft.loss.reading(scale) if draft.loss else LossReading(coupled=True),
            feed=draft.feed,
            wrappers=self._forwards.spend({id(self._parameters.by_name[name]) for name in draft.own}),
            callers=_callers(),
            optimizers=len(self._parameters.optimizers),
            scale=scale,
            held_back=draft.held_back,
            promised_divisor=promised_divisor(),
        )
        self._journal.write(backward)
        trainer = running_trainer() if self._recorded == 1 else None
        if trainer:
            self._journal.write(trainer)
        self._collectives.backward_ended()
        self._updates.backward_ended(backward.number)
        self._journal.advance()
