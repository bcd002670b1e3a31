"""What runs in the ranks of both launches of ``check-resume``: it records all of the training state at every step.

A rank that does not save cannot know when another does, so none waits for a save before it starts to record.
"""

from __future__ import annotations

import dataclasses
import functools
import random
import sys
import threading
import weakref
from typing import Any, Callable, Mapping

import torch
import torch.distributed as dist

from ....core.events.resume import TORCH_GENERATORS, HiddenStep, Hold, MicroBatch, OptimizerState, Position, StateSeen
from ....core.trace import Step
from .. import epoch_share, places
from ..backwards import MOST_BACKWARDS_A_STEP
from ..forwards import digest
from ..journal import RankJournal
from ..loaders import Loaders
from ..parameters import describe_stack
from ..script_recorder import ScriptRecorder
from ..sketch import Sketchbook, flattened, is_low_precision, tensors_in
from ..tensors import generators, held_by, local
from ..variables import Launch
from ..workers import state_of
from ..wrapping import watch_the_group
from . import holding, random_state, scope
from .keys import Keys
from .models import Models
from .optimizers import Optimizers, named_weights
from .saves import DCP, Saves

_MOST_INPUTS = 64  # of one micro-batch: a decoding loop calls its model without end, and the first calls tell


def _generators(found: scope.Scope) -> dict[str, str]:
    named = {**dict(zip(TORCH_GENERATORS, generators())), "Python's random": random}
    if "numpy.random" in sys.modules:
        named["numpy.random"] = sys.modules["numpy.random"]
    known = set(map(id, named.values()))
    named.update((path, each) for path, each in found.generators.items() if id(each) not in known)
    return {name: state_of(generator) for name, generator in named.items()}


def _running(package: str, attribute: str) -> Any:
    """This attribute of the innermost object of the package that has it and whose method is running."""
    for frame in places.frames():
        if package in str(frame.f_globals.get("__name__")) and hasattr(places.first_argument(frame), attribute):
            return getattr(places.first_argument(frame), attribute)
    return None


def _has_gradients(optimizer: Any) -> bool:
    gradients = [weight.grad for weight in held_by(optimizer) if weight.grad is not None]
    return any(bool(flattened(local(gradient)).any()) for gradient in gradients)


class ResumeWatcher(ScriptRecorder):
    def __init__(self, journal: RankJournal, steps: int, launch: Launch) -> None:
        super().__init__(journal, steps)
        self._launch = launch
        self._models, self._states, self._keys = Models(journal), Optimizers(journal), Keys(journal)
        self._saves = Saves(journal, self._models.weights, self._saving)
        self._loaders = Loaders(journal)
        self._modes: dict[int, str] = {}  # by id, the class of each layer that is in eval mode in this micro-batch
        self._built: weakref.WeakSet[Any] = weakref.WeakSet()
        self._thread = threading.local()
        self._batch: MicroBatch | None = None
        self._backwards = self._all_backwards = self._loads = self._checkpoints = 0
        self._in_backward = self._low_precision = False
        self._forecast: set[int] | None = set() if launch is Launch.RESUMED else None  # those that have had theirs
        self._scaler: dict[str, float] = {}

    def _install_probes(self) -> None:
        self.patches.around(torch.nn.Module, "__call__", self._call)
        self.patches.around(torch.autograd, "backward", self._backward)
        watch_the_group(self.patches, self._journal, self._joined, 1 if self._launch is Launch.RESUMED else 2)
        for part in (self._models, self._states, self._keys, self._saves, self._loaders):
            part.install(self.patches)
        self._journal.on_finish = self._script_ended

    def _joined(self) -> None:
        super()._joined()
        self._saves.writers.script = threading.get_ident()

    def _build_optimizer(self, original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        super()._build_optimizer(original, optimizer, *args, **kwargs)
        self._built.add(optimizer)

    def _optimized(self) -> set[int]:
        return {id(weight) for optimizer in list(self._built) for weight in held_by(optimizer)}

    # Checkpoints

    def _saving(self) -> None:
        if self._checkpoints and self._launch is Launch.ON_REAL_FILES:
            self._journal.park()  # nothing else keeps the first checkpoint as it is

    def _script_ended(self) -> None:
        self._settle(ending=True)
        self._loaders.read_the_datasets()

    def _settle(self, ending: bool = False) -> None:
        """Before training moves on: all that this rank has begun to save is written, and may be kept."""
        position = Position(self.trace.steps, self._backwards)
        if self._launch is Launch.RESUMED:
            return
        self._saves.writers.wait()
        saved = self._saves.take(position)
        if saved and position > Position():  # before any training there is nothing to lose
            optimizers: tuple[OptimizerState, ...] = ()
            if ending:  # no step will show the state
                with self._journal.watching("an optimizer"):
                    optimizers = self._states.read_all(self._models.names())
            self._journal.write(dataclasses.replace(saved, optimizers=optimizers))
            self._forecast, self._checkpoints = set(), self._checkpoints + 1
            holding.hold(self._journal, Hold(position, saved.with_optimizer))
        self._journal.advance(reached=position)

    # Micro-batches

    def _call(self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        depth = getattr(self._thread, "depth", 0)
        if self._journal.active and not self._in_backward and not torch.jit.is_tracing():
            self._models.called.add(id(module))
            if not depth and threading.get_ident() == self._saves.writers.script:
                with self._journal.watching("a model's inputs"):
                    self._enter(module, [args, kwargs])
            if self._batch and torch.is_grad_enabled():
                self._modes[id(module)] = "" if module.training else type(module).__name__
        self._thread.depth = depth + 1
        try:
            output = original(module, *args, **kwargs)
        finally:
            self._thread.depth = depth
        self._low_precision |= isinstance(output, torch.Tensor) and output.requires_grad and is_low_precision(output)
        return output

    def _enter(self, module: Any, arguments: Any) -> None:
        self._journal.advance()
        if not torch.is_grad_enabled() and not module.training:
            return
        # A forward before the load only makes lazy layers or warms up.
        loads = self._loads if self.trace.steps else self._saves.loads + self._keys.loads
        if self._batch is None or loads != self._loads:
            self._loads = loads
            holders = self._models.read(scope.search(), self._optimized(), only_small=True)
            carried = not self.trace.steps and any(map(_has_gradients, list(self._built)))
            self._batch = MicroBatch(holders=holders, carried=carried)
        if torch.is_grad_enabled() and len(self._batch.inputs) < _MOST_INPUTS:
            self._batch = self._with_inputs(self._batch, arguments)

    def _with_inputs(self, batch: MicroBatch, arguments: Any) -> MicroBatch:
        samples = [tensor for tensor in map(local, tensors_in(arguments, depth=5)) if not tensor.requires_grad]
        inputs = (*batch.inputs, *filter(None, (digest([tensor]) for tensor in samples)))
        batch = dataclasses.replace(batch, inputs=inputs, rows=(*batch.rows, *epoch_share.fingerprints(samples)))
        if batch.random:
            return batch
        own, is_first = random_state.read(), not (self._all_backwards or self.trace.steps)
        borrowed = (
            is_first and dist.is_initialized() and random_state.borrow(self._journal.folder, dist.get_rank(), inputs)
        )
        return dataclasses.replace(batch, random=own, borrowed=borrowed)

    def _end_the_micro_batch(self) -> None:
        in_eval_mode = tuple(sorted(filter(None, self._modes.values())))
        self._journal.write(dataclasses.replace(self._batch or MicroBatch(), in_eval_mode=in_eval_mode))
        self._batch, self._modes = None, {}

    def _backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward or not self._journal.active:
            return original(*args, **kwargs)
        if self._backwards >= MOST_BACKWARDS_A_STEP:
            self._journal.park()
        self._settle()
        self._end_the_micro_batch()
        self._all_backwards += 1
        self._journal.advance(backwards=self._all_backwards)
        self._in_backward = True
        try:
            return original(*args, **kwargs)
        except Exception as error:
            self._journal.raised(error, final=False)
            raise
        finally:
            self._in_backward = False
            self._backwards += 1

    # Steps

    def _step(self, original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._journal.active:
            self._count_a_step_without_a_group()
            return original(optimizer, *args, **kwargs)
        hidden = any(str(frame.f_globals.get("__name__")).startswith(DCP) for frame in places.frames())
        if hidden:
            self._journal.write_once(HiddenStep(places.here()))
        # DeepSpeed and some scripts step once before any backward, so that there is a state to load into.
        has_trained = self._all_backwards or args or kwargs.get("closure") or _has_gradients(optimizer)
        step = functools.partial(super()._step, original) if has_trained and not hidden else original
        return step(optimizer, *args, **kwargs)

    def _scaler_step(self, original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._journal.active:
            self._scaler = {name.strip("_"): float(value) for name, value in scaler.state_dict().items()}
        return super()._scaler_step(original, scaler, *args, **kwargs)

    def _weights(self) -> Mapping[str, Any]:
        """A step has none of its own: ``StateSeen`` has those from before it."""
        return {}

    def _begin(self, optimizer: Any) -> Step:
        self._settle()
        self._keys.report()
        if self._batch and self._batch.inputs:  # gradients that no backward has made
            self._end_the_micro_batch()
        with self._journal.watching("the state of training"):
            names = self._models.names()
            self._journal.write(self._state(optimizer, names))
            weights = named_weights(optimizer, names)
            if not self.trace.steps and weights:
                describe_stack(self._journal, next(iter(weights.values())))
            gradients = ((name, local(self.gradient_of(optimizer, weight))) for name, weight in weights.items())
            return Step(Sketchbook(gradients).store(self.trace))
        return Step({})

    def _state(self, optimizer: Any, names: Mapping[int, str]) -> StateSeen:
        found, number, loss_scale = scope.search(), self._states.number(optimizer), self._scaler
        forecast = self._forecast is not None and number not in self._forecast
        if self._forecast is not None:
            self._forecast.add(number)
        of_deepspeed = _running("deepspeed", "loss_scaler")
        if of_deepspeed:
            loss_scale = {"scale": float(of_deepspeed.cur_scale)}
        return StateSeen(
            optimizer=self._states.read(optimizer, names, forecast),
            holders=self._models.read(found, self._optimized()),
            generators=_generators(found),
            loss_scale=loss_scale,
            epoch=_running("lightning", "current_epoch"),
            low_precision=self._low_precision,
            seed=int(torch.initial_seed()),
        )

    def stepped(self, optimizer: Any, step: Step) -> None:
        self._backwards, self._batch, self._scaler = 0, None, {}
        self._models.called.clear()
        self._journal.advance(steps=self.trace.steps)
        if self.trace.steps >= self._limit or holding.is_the_last(self._journal, self.trace.steps):
            self._loaders.read_the_datasets()
            self._journal.park()
