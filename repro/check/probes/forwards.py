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

from ...core.events.backward import CutOff, Expecting, Feed, ModuleInput, WrapperState
from ...core.trace import raw_bytes
from ...record import private_names
from ...record.recorder import Patches
from ...record.strategies import fsdp2
from . import flow, places
from .compiling import Compiling
from .first_step import FirstStepProbe
from .journal import RankJournal
from .loaders import Loaders
from .modes import ModeWatch
from .recomputing import Recomputing
from .sketch import SMALL, flattened, sketch, tensors_in

_TRACED_CALLS = 8  # anomaly mode is slow, so it gives up on a backward that does not come
_MOST_INPUTS = 64  # for one backward: a decoding loop calls its model without end, and the first calls tell


@dataclass
class Wrapper:
    """One DDP instance."""

    number: int
    modules: frozenset[int]
    expecting: Expecting = Expecting.NOTHING
    inside: bool = False
    location: str | None = None  # of its last forward
    bypass: str | None = None  # of a call of its module that went round it


def _prepared_for(ddp: Any) -> Expecting:
    return Expecting.SYNC if ddp.require_backward_grad_sync else Expecting.NO_SYNC


def digest(tensors: Iterable[Any]) -> str:
    samples = [tensor for tensor in tensors if not tensor.requires_grad and tensor.numel()]
    hashed = hashlib.sha256()
    for tensor in samples:
        values = (tensor if type(tensor) is torch.Tensor and tensor.numel() <= SMALL else sketch(tensor)).cpu()
        values = flattened(values).contiguous()
        hashed.update(raw_bytes(values))
    return hashed.hexdigest()[:16] if samples else ""


def _rows(tensors: list[Any]) -> int:
    for tensor in tensors:
        if tensor.dim():
            return len(tensor)
    return 0


def _reentrant_checkpoint() -> str | None:
    """The line of the reentrant checkpoint that is running its forward, if one is."""
    for frame in places.frames():
        if frame.f_code.co_name == "forward" and frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return places.choose_among(places.frames(frame)) or ""
    return None


class Forwards:
    def __init__(self, journal: RankJournal, loaders: Loaders, evaluating: Callable[[Any], None]) -> None:
        self._journal, self._loaders, self._evaluating = journal, loaders, evaluating
        self.wrappers: weakref.WeakKeyDictionary[Any, Wrapper] = weakref.WeakKeyDictionary()
        self.in_backward = False
        self._recomputing, self._compiling = Recomputing(journal), Compiling(journal)
        self._modes, self.first_step = ModeWatch(), FirstStepProbe()
        self._thread = threading.local()
        self._inputs: list[ModuleInput] = []
        self._first_layer: ModuleInput | None = None
        self._starved: dict[int, str] = {}
        self._origins: list[flow.Origin] = []
        self._outsiders: dict[Any, str | None] | None = {}  # modules called for the first loss, and from where
        self._called: set[int] = set()  # by id, the modules that ran within those
        self._traced = 0
        self._tracing = False

    def install(self, patches: Patches) -> None:
        patches.around(torch.nn.Module, "__call__", self._call)
        patches.around(DistributedDataParallel, "forward", self._through_ddp)
        self._recomputing.install(patches)
        self._compiling.install(patches)
        self._modes.install(patches)

    @property
    def in_a_model(self) -> bool:
        return bool(getattr(self._thread, "depth", 0))

    def captures_a_graph(self) -> bool:
        """The capture of a CUDA graph forbids a sync with the host, and its replays run none of our code."""
        if not torch.cuda.is_initialized() or not getattr(torch.cuda, "is_current_stream_capturing", bool)():
            return False
        self._journal.missed("a CUDA graph", RuntimeError("its replays run no Python. Check the script without it"))
        return True

    def take_feed(self) -> Feed:
        self._recomputing.expire()
        self._compiling.backward_begins()
        self.first_step.backward_begins()
        feed = Feed(tuple(self._inputs), self._first_layer, self._loaders.latest, self._modes.take())
        self._inputs, self._first_layer = [], None
        self._traced = _TRACED_CALLS
        self._trace_lines(False)
        return feed

    def take_outsiders(self) -> dict[Any, str | None]:
        called, self._outsiders = self._outsiders or {}, None
        outsiders: dict[Any, str | None] = {}
        for module, line in called.items():
            outsiders.update(dict.fromkeys(self._parts_in_use(module), line))
        return outsiders

    def _parts_in_use(self, module: Any) -> list[Any]:
        """One that holds the wrapped model may also hold an average of its weights, which the loss never sees."""
        if not any(inner in self.wrappers for inner in module.modules()):
            return [module]
        parts = []
        for child in module.children():
            if child not in self.wrappers and not self._called.isdisjoint(map(id, child.modules())):
                parts += self._parts_in_use(child)
        return parts

    def spend(self, reached: set[int]) -> dict[int, WrapperState]:
        """How a backward found the wrappers of the parameters with these ids. They expect no second one."""
        states = {}
        for ddp, wrapper in list(self.wrappers.items()):
            if reached.isdisjoint(map(id, ddp.module.parameters())):
                continue
            # Lightning's manual optimization decides at the backward, which is within the forward.
            expecting = _prepared_for(ddp) if wrapper.inside else wrapper.expecting
            static = bool(private_names.read(ddp, "static_graph"))
            states[wrapper.number] = WrapperState(expecting, wrapper.inside, wrapper.location, wrapper.bypass, static)
            wrapper.expecting, wrapper.bypass = Expecting.SPENT, None
        return states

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
        self._journal.advance(training=torch.is_grad_enabled() and bool(ddp.module.training))
        if torch.is_grad_enabled():
            again = wrapper.expecting is Expecting.SYNC and next(ddp.module.buffers(), None) is not None
            rebroadcast = again and private_names.read(ddp, "broadcast_buffers", False) is not False
            self._journal.advance(rebroadcast=rebroadcast)
            wrapper.expecting = _prepared_for(ddp)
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
        if self._compiling.in_graph or not self._journal.active or torch.jit.is_tracing() or self.captures_a_graph():
            return original(module, *args, **kwargs)
        if self._recomputing.watches_layers:
            original = functools.partial(self._recomputing.call_layer, original)
        if self.in_backward:
            return original(module, *args, **kwargs)
        depth = getattr(self._thread, "depth", 0)
        if self._outsiders:
            self._called.add(id(module))
        if not depth or self._first_layer is None:
            with contextlib.suppress(Exception):  # under vmap, say; equal gradients still show equal samples
                self._enter(module, [args, kwargs], outermost=not depth)
        self._thread.depth = depth + 1
        try:
            output = original(module, *args, **kwargs)
        finally:
            self._thread.depth = depth
        self.first_step.layer_ran(output)
        if self._starved:
            with self._journal.watching("layers without a gradient"):
                self._follow_output(module, output)
        return output

    def _enter(self, module: Any, arguments: Any, outermost: bool) -> None:
        module = private_names.read(module, "_modules", {}).get("_orig_mod", module)  # what torch.compile was given
        if outermost:
            self._journal.advance()
            if fsdp2.in_use():
                self._journal.advance(training=torch.is_grad_enabled() and bool(module.training))
            if self._outsiders is not None and module not in self.wrappers:
                self._outsiders.setdefault(module, places.here())
            with self._journal.watching("the modes of layers"):
                self._modes.called(module)
        if not torch.is_grad_enabled():
            if outermost:
                self._loaders.evaluated(lambda: digest(tensors_in(arguments, depth=5)))
            if outermost and not module.training:
                self._evaluating(module)
            if outermost and not module.training and any(id(module) in w.modules for w in self.wrappers.values()):
                self._loaders.latest = None  # an evaluation
            return
        if outermost:
            self._traced += 1
            self._trace_lines(self._traced <= _TRACED_CALLS)
            tensors = list(tensors_in(arguments, depth=5))
            self.first_step.model_called(tensors)
            if len(self._inputs) < _MOST_INPUTS:
                self._inputs.append(ModuleInput(digest(tensors), _rows(tensors), places.here()))
            self._note_bypass(module)
        if self._first_layer is None and private_names.read(module, "_parameters") and not module._modules:
            tensors = list(tensors_in(arguments))
            self._first_layer = ModuleInput(digest(tensors), _rows(tensors))

    def _note_bypass(self, module: Any) -> None:
        for ddp, wrapper in list(self.wrappers.items()):
            if module is not ddp and id(module) in wrapper.modules and not wrapper.inside and not wrapper.bypass:
                # The line to change calls the model, and is not in one of the model's own methods.
                outside = (f for f in places.frames() if id(places.first_argument(f)) not in wrapper.modules)
                wrapper.bypass = places.choose_among(outside)

    def _follow_output(self, module: Any, output: Any) -> None:
        own = [parameter for parameter in module._parameters.values() if getattr(parameter, "requires_grad", False)]
        if not own or not self._starved.keys() >= set(map(id, own)):
            return
        checkpoint = None if torch.is_grad_enabled() else _reentrant_checkpoint()
        if not module.training and not torch.is_grad_enabled() and checkpoint is None:
            return  # frozen by hand: in eval mode and under no_grad
        names = tuple(self._starved[id(parameter)] for parameter in own)
        cut = CutOff(names, checkpoint or places.here(), checkpoint=checkpoint is not None)
        report = functools.partial(self._journal.write, cut)
        if checkpoint is not None:
            report()
        else:
            self._origins.append(flow.Origin(lambda attached: report, ends_at_detach=False))
            flow.mark(output, self._origins[-1])
