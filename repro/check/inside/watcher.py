"""The recorder, extended to a script that it knows nothing about.

Beside each step it records what the rank's own samples gave in each backward, before any sync. One process that is
fed the same samples adds up exactly those gradients, so the script need not be able to run on one.
"""

from __future__ import annotations

import functools
import gc
import platform
import sys
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ...trace import Step, Stored
from ...training.recorder import Recorder
from . import places
from .buffers import Buffers
from .collectives import Collectives
from .forwards import Forwards, Wrapper
from .journal import Journal
from .loaders import Loaders
from .loss import Loss
from .sketch import sketch, tensors_in
from .updates import Updates

MOST_BACKWARDS_A_STEP = 2048
# A script may fit something small before it starts its ranks.
STEPS_ALONE_PER_STEP = 10
_PACKAGES = ("torch", "lightning", "pytorch_lightning", "transformers", "accelerate")
_FOLLOWED_STEPS = 6


def _callers() -> list[str]:
    """The framework functions that led to this backward."""
    found = set()
    for frame in places.frames():
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _PACKAGES[1:] or package == "lightning_fabric":
            found.add(f"{package.replace('pytorch_', '')}.{frame.f_code.co_name}")
    return sorted(name for name in found if name.endswith(("backward", "training_step")))


def _sharded(parameter: Any) -> bool:
    return any(hasattr(parameter, mark) for mark in ("to_local", "_is_flat_param", "_fsdp_flattened", "ds_id"))


class Watcher(Recorder):
    def __init__(self, journal: Journal, steps: int) -> None:
        super().__init__(journal.trace)
        self._journal, self._limit = journal, steps
        self._loaders = Loaders(journal)
        self._forwards = Forwards(journal, self._loaders)
        self._collectives = Collectives(journal)
        self._buffers = Buffers(journal)
        self._updates = Updates(journal, self._gradients)
        self._built: weakref.WeakKeyDictionary[Any, tuple[str | None, bool]] = weakref.WeakKeyDictionary()
        self._in_ddp: set[int] = set()
        self._have_stepped: set[str | None] = set()  # the lines that built them
        self._inner_loops: set[str | None] = set()
        self._fed: set[str] = set()
        self._groups: list[Any] = []
        self._wraps = self._backwards = self._since_step = self._steps_alone = 0
        self._compiled = False

    def install(self) -> None:
        if not dist.is_available():
            return
        super().install()
        around = self.patches.around
        for home in (dist, dist.distributed_c10d):
            around(home, "init_process_group", self._join)
        around(dist, "destroy_process_group", self._leave)
        around(torch.optim.Optimizer, "__setstate__", self._build_optimizer)
        around(DistributedDataParallel, "__init__", self._wrap)
        around(DistributedDataParallel, "register_comm_hook", functools.partial(self._mention, "comm_hook"))
        around(dist.algorithms.join.Join, "__exit__", functools.partial(self._mention, "out_of_inputs"))
        around(torch.autograd, "backward", self._backward)
        around(torch.nn.Parameter, "__setattr__", self._set_attribute)
        around(torch.nn.Module, "requires_grad_", self._set_trainable)
        around(torch.nn.Module, "load_state_dict", functools.partial(self._mention, "load"))
        if hasattr(torch, "compile"):
            around(torch, "compile", self._compile)
        for part in (self._loaders, self._forwards, self._collectives, self._updates):
            part.install(self.patches)

    def store(self, tensor: Any) -> Stored:
        with self._journal.watching("a parameter or its gradient"):
            return self.trace.store(sketch(tensor))
        return self.trace.store(torch.zeros(0))

    # The process group and DDP

    def _join(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._journal.start_pulse()
        result = original(*args, **kwargs)
        if dist.get_world_size() > 1:
            self._journal.join(dist.get_rank(), dist.get_world_size())
            self.trace = self._journal.trace
        return result

    def _leave(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        error = sys.exc_info()[1]
        if isinstance(error, Exception):  # in a finally block: the peers are about to fail too
            self._journal.raised(error, final=False)
        return original(*args, **kwargs)

    def _mention(self, kind: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._journal.event(kind, location=places.here())
        return original(*args, **kwargs)

    def _compile(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._compiled = True
        return original(*args, **kwargs)

    def _set_attribute(self, original: Callable[..., None], parameter: Any, name: str, value: Any) -> None:
        if name == "requires_grad" and value and id(parameter) in self._in_ddp and not parameter.requires_grad:
            self._journal.event("unfreeze", location=places.here())
        original(parameter, name, value)

    def _set_trainable(self, original: Callable[..., Any], module: Any, requires_grad: bool = True) -> Any:
        if requires_grad and any(id(p) in self._in_ddp and not p.requires_grad for p in module.parameters()):
            self._journal.event("unfreeze", location=places.here())
        return original(module, requires_grad)

    def _wrap(self, original: Callable[..., None], ddp: Any, /, *args: Any, **kwargs: Any) -> None:
        original(ddp, *args, **kwargs)
        if not self._journal.active:
            return
        with self._journal.watching("DistributedDataParallel"):
            # If DDP's reducer holds the last reference to a gloo group, freeing it can deadlock on the GIL.
            self._groups.append(ddp.process_group)
            module = ddp.module
            self._watch_model(module)
            self._wraps += 1
            self._forwards.wrappers[ddp] = Wrapper(self._wraps, frozenset(map(id, [ddp, *module.modules()])))
            self._in_ddp.update(map(id, module.parameters()))
            ignored = getattr(ddp, "parameters_to_ignore", ())
            self._journal.event(
                "wrap",
                wrapper=self._wraps,
                location=places.here(),
                parameters=[self._names[id(p)] for p in module.parameters()],
                trainable=[self._names[id(p)] for p in module.parameters() if p.requires_grad],
                ignored=[self._names[id(p)] for name, p in module.named_parameters() if name in ignored],
                find_unused=bool(ddp.find_unused_parameters),
                ranks=dist.get_world_size(ddp.process_group),
            )
            self._describe_stack(next(module.parameters()))

    def _describe_stack(self, parameter: Any) -> None:
        loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES}
        versions = {name: str(version) for name, version in loaded.items() if version}
        backend, device = str(dist.get_backend()), parameter.device.type
        self._journal.advance(device=device)
        self._journal.event("stack", **versions, python=platform.python_version(), backend=backend, device=device)

    # Parameters and optimizers

    def _watch_model(self, module: Any) -> None:
        self.watch(module, f"{type(module).__name__}." if self.parameters else "")

    def _build_optimizer(self, original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        super()._build_optimizer(original, optimizer, *args, **kwargs)
        with self._journal.watching("an optimizer"):
            location = places.here()
            self._built.setdefault(optimizer, (location, location in self._have_stepped))

    def _held(self, optimizer: Any) -> list[Any]:
        """Nothing for an inner loop's optimizer: one that is built again and again, for tensors outside DDP."""
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        location, again = self._built.get(optimizer, (None, False))
        if again and self._in_ddp and not any(id(parameter) in self._in_ddp for parameter in held):
            if location not in self._inner_loops:
                self._inner_loops.add(location)
                self._journal.event("inner_loop", location=location)
            return []
        return held

    def _name_the_rest(self) -> None:
        """Name what the optimizers hold outside DDP, after the largest module that owns it."""
        unnamed = [p for optimizer in list(self._built) for p in self._held(optimizer) if id(p) not in self._names]
        if not unnamed:
            return
        modules = [found for found in gc.get_objects() if issubclass(type(found), torch.nn.Module)]
        plain = (m for m in modules if hasattr(m, "_modules") and not isinstance(m, DistributedDataParallel))
        owners = sorted(((m, set(map(id, m.parameters()))) for m in plain), key=lambda pair: -len(pair[1]))
        for parameter in unnamed:
            owner = next((module for module, held in owners if id(parameter) in held), None)
            if owner is not None and id(parameter) not in self._names:
                self._watch_model(owner)
            self._name(parameter, f"tensor{len(self.parameters)}")
        self._describe_stack(unnamed[0])

    def _watch_outsiders(self) -> None:
        """A teacher or a target network gets no broadcast from DDP, and must still be the same on every rank."""
        outsiders, self._forwards.outsiders = self._forwards.outsiders or {}, None
        for module, location in outsiders.items():
            new = [parameter for parameter in module.parameters() if id(parameter) not in self._names]
            if new and not any(map(_sharded, new)):
                self._watch_model(module)
                self._journal.event("outsider", location=location, parameters=[self._names[id(p)] for p in new])

    def _gradients(self) -> dict[str, Stored]:
        return {name: self.store(p.grad) for name, p in self.parameters.items() if p.is_leaf and p.grad is not None}

    def _step(self, original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._journal.active and self._held(optimizer):
            return super()._step(original, optimizer, *args, **kwargs)
        result = original(optimizer, *args, **kwargs)
        if not self._journal.active:
            self._steps_alone += 1
            self._since_step = 0
            if self._steps_alone >= STEPS_ALONE_PER_STEP * self._limit:
                self._journal.park("alone")
        return result

    def _scaler_step(
        self, original: Callable[..., Any], scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        step = functools.partial(super()._scaler_step, original) if self._journal.active else original
        return step(scaler, optimizer, *args, **kwargs)

    def _begin(self, optimizer: Any) -> Step:
        with self._journal.watching("an optimizer"):
            self._name_the_rest()
        step, held = super()._begin(optimizer), self._held(optimizer)
        self._journal.event(
            "begin",
            location=places.here(),
            built=self._built.get(optimizer, (None,))[0],
            trainable=[self._names[id(parameter)] for parameter in held if parameter.requires_grad],
            coarse=any(parameter.element_size() < 4 for parameter in held if parameter.requires_grad),
            sharded=any(map(_sharded, held)),
            in_backward=self._forwards.in_backward,
            collectives=self._collectives.used,
            compiled=self._compiled,
        )
        return step

    def stepped(self, optimizer: Any, step: Step) -> None:
        self._since_step = 0
        self._have_stepped.add(self._built.get(optimizer, (None,))[0])
        self._journal.advance(steps=self.trace.steps)
        self._collectives.expire()
        self._fed.update(name for name, gradient in step.gradients.items() if gradient and gradient.norm)
        starved = {id(self.parameters[name]): name for name in step.gradients if name not in self._fed}
        self._forwards.follow(starved if self.trace.steps < _FOLLOWED_STEPS else {})
        self._buffers.expire()
        if self.trace.steps < _FOLLOWED_STEPS:
            with self._journal.watching("buffers"):
                self._buffers.record([ddp.module for ddp in self._forwards.wrappers])
        if self.trace.steps >= self._limit:
            self._journal.park("steps")

    # Backward

    def _backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._forwards.in_backward:  # a reentrant checkpoint's own
            return original(tensors, *args, **kwargs)
        self._since_step += 1
        if self._since_step > MOST_BACKWARDS_A_STEP:
            self._journal.park("no step")
        if not self._journal.active:
            return original(tensors, *args, **kwargs)
        self._backwards += 1
        self._journal.advance(backwards=self._backwards)
        record: dict[str, Any] = {}
        own: dict[str, Any] = {}
        hooks, loss = [], None
        with self._journal.watching("a backward"):
            record = self._forwards.take()
            self._name_the_rest()
            self._watch_outsiders()
            record["carried"] = {name: stored for name, stored in self._gradients().items() if stored.norm}
            # Registered now, so that they see what the script's own hooks have made of a gradient.
            trainable = ((name, p) for name, p in self.parameters.items() if p.requires_grad)
            hooks = [p.register_hook(functools.partial(self._arrived, own, name)) for name, p in trainable]
        with self._journal.watching("the loss"):
            loss = Loss(list(tensors_in(tensors)))
        self._forwards.in_backward = True
        try:
            result = original(tensors, *args, **kwargs)
        except Exception as error:
            self._journal.raised(error, final=False)
            raise
        finally:
            self._forwards.in_backward = False
            for hook in hooks:
                hook.remove()
            if loss:
                loss.release()
        with self._journal.watching("a backward"):
            self._record_backward(record, own, loss)
        return result

    def _arrived(self, own: dict[str, Any], name: str, gradient: Any) -> None:
        if gradient is not None:
            with self._journal.watching("a backward"):
                own[name] = sketch(gradient) + own.get(name, 0)

    def _record_backward(self, record: dict[str, Any], own: dict[str, Any], loss: Loss | None) -> None:
        reached, wrappers = {id(self.parameters[name]) for name in own}, {}
        for ddp, wrapper in list(self._forwards.wrappers.items()):
            if any(id(parameter) in reached for parameter in ddp.module.parameters()):
                state = wrapper.state
                if wrapper.inside:  # Lightning's manual optimization decides at the backward
                    state = "sync" if ddp.require_backward_grad_sync else "no_sync"
                wrappers[str(wrapper.number)] = {
                    "state": state,
                    "inside": wrapper.inside,
                    "forward": wrapper.location,
                    "bypass": wrapper.bypass,
                    "static_graph": bool(getattr(ddp, "static_graph", False)),
                }
                wrapper.state, wrapper.bypass = "spent", None
        self._journal.event(
            "backward",
            **record,
            location=places.here(),
            callers=_callers(),
            own={name: self.trace.store(values) for name, values in own.items()},
            after=self._gradients(),
            wrappers=wrappers,
            optimizers=len(self._built),
            scale=self._updates.scale,
            collectives=self._collectives.used,
            terms=loss.terms if loss else [],
            factors=loss.factors if loss else [],
            coupled=loss.coupled if loss else True,
            divisors=loss.divisors if loss else [],
            constants=loss.constants if loss else [],
        )
        self._collectives.used = {}
        self._updates.backward_ended()
        self._journal.advance()
