"""Watches module calls: what goes in, whether it goes through DDP, and which layers feed the loss in vain."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import threading
import weakref
from dataclasses import dataclass
from typing import Any, Callable, Iterable

import torch
from torch.nn.parallel import DistributedDataParallel

from ...training.recorder import Patches
from . import flow, places
from .journal import Journal
from .loaders import Loaders
from .sketch import sketch, tensors_in

_TRACED_CALLS = 8  # anomaly mode is slow, so it gives up on a backward that does not come


@dataclass
class Wrapper:
    """One DDP instance. ``state`` is what its reducer expects of the next backward."""

    number: int
    modules: frozenset[int]
    state: str = "none"  # or sync, no_sync, spent
    inside: bool = False
    location: str | None = None  # of its last forward
    bypass: str | None = None  # of a call of its module that went round it


def _digest(tensors: Iterable[Any]) -> str:
    values = [sketch(tensor).tolist() for tensor in tensors if not tensor.requires_grad and tensor.numel()]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16] if values else ""


def _rows(tensors: list[Any]) -> int:
    return next((len(tensor) for tensor in tensors if tensor.dim()), 0)


def _reentrant_checkpoint() -> str | None:
    """The line of the reentrant checkpoint that is running its forward, if one is."""
    for frame in places.frames():
        if frame.f_code.co_name == "forward" and frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return places.choose((outer.f_code.co_filename, outer.f_lineno) for outer in places.frames(frame)) or ""
    return None


class Forwards:
    def __init__(self, journal: Journal, loaders: Loaders) -> None:
        self._journal, self._loaders = journal, loaders
        self.wrappers: weakref.WeakKeyDictionary[Any, Wrapper] = weakref.WeakKeyDictionary()
        self.in_backward = False
        self._thread = threading.local()
        self._inputs: list[dict[str, Any]] = []
        self._first_layer: dict[str, Any] | None = None
        self._starved: dict[int, str] = {}
        self._origins: list[flow.Origin] = []
        self.outsiders: dict[Any, str | None] | None = {}  # modules called for the first loss, and from where
        self._traced = 0
        self._tracing = False

    def install(self, patches: Patches) -> None:
        patches.around(torch.nn.Module, "__call__", self._call)
        patches.around(DistributedDataParallel, "forward", self._through_ddp)

    def take(self) -> dict[str, Any]:
        """What went into the model since the last backward."""
        seen = {"inputs": self._inputs, "first_layer": self._first_layer, "loader": self._loaders.latest}
        self._inputs, self._first_layer = [], None
        self._traced = _TRACED_CALLS
        self._trace_lines(False)
        return seen

    def follow(self, starved: dict[int, str]) -> None:
        """Follow the output of the layers that own these parameters, which have had no gradient so far."""
        self._starved = starved
        while self._origins:
            self._origins.pop().live = False

    def _trace_lines(self, wanted: bool) -> None:
        """For the first loss only, have autograd note the line that made each node."""
        if wanted != self._tracing and (self._tracing or not torch.is_anomaly_enabled()):
            with contextlib.suppress(TypeError):  # before torch 1.13 it cannot be had without the check for NaN
                torch.set_anomaly_enabled(wanted, not wanted)
                self._tracing = wanted

    def _through_ddp(self, original: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        wrapper = self.wrappers.get(ddp) if self._journal.active else None
        if wrapper is None:
            return original(ddp, *args, **kwargs)
        self._journal.advance(training=torch.is_grad_enabled() and ddp.module.training)
        if torch.is_grad_enabled():
            again = wrapper.state == "sync" and getattr(ddp, "broadcast_buffers", False) is not False
            self._journal.advance(rebroadcast=again and next(ddp.module.buffers(), None) is not None)
            wrapper.state = "sync" if ddp.require_backward_grad_sync else "no_sync"
            wrapper.location = places.here()
        wrapper.inside = True
        try:
            return original(ddp, *args, **kwargs)
        except Exception as error:
            self._journal.raised(error, final=False)
            raise
        finally:
            wrapper.inside = False

    def _call(self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.in_backward or not self._journal.active or torch.jit.is_tracing():
            return original(module, *args, **kwargs)
        depth = getattr(self._thread, "depth", 0)
        if not depth or self._first_layer is None:
            with contextlib.suppress(Exception):  # under vmap, say; equal gradients still show equal samples
                self._enter(module, [args, kwargs], outermost=not depth)
        self._thread.depth = depth + 1
        try:
            output = original(module, *args, **kwargs)
        finally:
            self._thread.depth = depth
        if self._starved:
            with self._journal.watching("layers without a gradient"):
                self._follow_output(module, output)
        return output

    def _enter(self, module: Any, arguments: Any, outermost: bool) -> None:
        if outermost:
            self._journal.advance()
            if self.outsiders is not None and self.wrappers and module not in self.wrappers:
                self.outsiders.setdefault(module, places.here())
        if not torch.is_grad_enabled():
            if outermost and not module.training and any(id(module) in w.modules for w in self.wrappers.values()):
                self._loaders.latest = None  # an evaluation
            return
        if outermost:
            self._traced += 1
            self._trace_lines(self._traced <= _TRACED_CALLS)
            tensors = list(tensors_in(arguments, depth=5))
            if len(self._inputs) < 64:
                self._inputs.append({"digest": _digest(tensors), "rows": _rows(tensors), "location": places.here()})
            self._note_bypass(module)
        if self._first_layer is None and module._parameters and not module._modules:
            tensors = list(tensors_in(arguments))
            self._first_layer = {"digest": _digest(tensors), "rows": _rows(tensors)}

    def _note_bypass(self, module: Any) -> None:
        for ddp, wrapper in list(self.wrappers.items()):
            if module is not ddp and id(module) in wrapper.modules and not wrapper.inside and not wrapper.bypass:
                # The line to change calls the model, and is not in one of the model's own methods.
                outside = (f for f in places.frames() if id(places.first_argument(f)) not in wrapper.modules)
                wrapper.bypass = places.choose((frame.f_code.co_filename, frame.f_lineno) for frame in outside)

    def _follow_output(self, module: Any, output: Any) -> None:
        own = [parameter for parameter in module._parameters.values() if getattr(parameter, "requires_grad", False)]
        if not own or any(id(parameter) not in self._starved for parameter in own):
            return
        checkpoint = None if torch.is_grad_enabled() else _reentrant_checkpoint()
        if not module.training and not torch.is_grad_enabled() and checkpoint is None:
            return  # frozen by hand: in eval mode and under no_grad
        report = functools.partial(
            self._journal.event,
            "cut_off",
            parameters=[self._starved[id(parameter)] for parameter in own],
            location=checkpoint or places.here(),
            checkpoint=checkpoint is not None,
        )
        if checkpoint is not None:
            report()
        else:
            self._origins.append(flow.Origin(lambda attached: report, ends_at_detach=False))
            flow.mark(output, self._origins[-1])
