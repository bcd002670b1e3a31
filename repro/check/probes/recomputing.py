"""Compares what a backward computes again with what the forward computed. Only then is the gradient the loss's own.

There are two ways to recompute. Hooks on saved tensors must give back the values that they were handed. An autograd
Function that runs its block again must get what it first returned, and so must each layer that gets the same input.
"""

from __future__ import annotations

import functools
import inspect
import re
from dataclasses import dataclass, field
from typing import Any, Callable

import torch

from ...core.events.reference import LeftCheckpoint, Recomputed
from ...record import private_names
from ...record.interception import intercept
from ...record.recorder import Patches
from . import flow, places
from .journal import RankJournal
from .sketch import sketch, tensors_in

_STEPS = 3  # it costs two passes over every activation, and a block that is not repeatable shows at once
# Kernels that add in any order, and those that differ with and without a gradient, stay far below these.
_BOUND = 1e-3
_COARSE_BOUND = 3e-2
_RECOMPUTES = re.compile(r"checkpoint|ckpt|recomput|remat", re.IGNORECASE)
_FIRST_RUN = "_ddp_repro_first_run"


class _Value:
    """What is kept of a tensor."""

    def __init__(self, tensor: Any) -> None:
        self.shape, self.coarse = tensor.shape, tensor.dtype in (torch.float16, torch.bfloat16)
        with torch.no_grad():
            plain = tensor.detach()
            self.sketch = sketch(plain.nan_to_num(0, 0, 0) if plain.is_floating_point() else plain).double()

    def distance(self, other: _Value) -> float:
        size = float(torch.maximum(self.sketch.norm(), other.sketch.norm()))
        return float((self.sketch - other.sketch).norm()) / size if size else 0.0


def _has_values(tensor: Any) -> bool:
    """Kernels save workspaces as bytes and seeds as single integers, and leave both unset if they need none."""
    plain = tensor.layout == torch.strided and not getattr(tensor, "is_nested", False) and not tensor.is_meta
    workspace = tensor.dtype == torch.uint8 or (tensor.numel() <= 2 and not tensor.is_floating_point())
    eight_bit_float = tensor.is_floating_point() and tensor.element_size() == 1
    ordinary = type(tensor) is torch.Tensor or flow.is_marked(tensor)  # a parameter is not computed
    if not ordinary or not plain or workspace or eight_bit_float or not tensor.numel():
        return False
    return not hasattr(tensor, "untyped_storage") or bool(tensor.untyped_storage().nbytes())  # FSDP frees storage


def _values(tensors: Any) -> list[_Value]:
    return [_Value(tensor) for tensor in tensors_in(tensors) if _has_values(tensor)]


def _distance(again: list[_Value], first: list[_Value]) -> float | None:
    """Of the worst value from its nearest first one. ``None`` if no shapes pair up."""
    distances = []
    for value in again:
        alike = [value.distance(earlier) for earlier in first if earlier.shape == value.shape]
        if alike:
            distances.append(min(alike))
    return max(distances, default=None)


@dataclass
class _LayerCall:
    layer: Any
    inputs: list[_Value]
    outputs: list[_Value]


@dataclass
class _Block:
    """The first run of something that a backward may run again."""

    location: str | None
    by_name: bool = True
    forgets_random_state: bool = False
    coarse: bool = False
    outputs: list[_Value] = field(default_factory=list)
    calls: list[_LayerCall] = field(default_factory=list)
    calls_again: int = 0
    origin: flow.Origin | None = None


@dataclass(frozen=True)
class _Packed:
    inner: Any
    value: _Value


def _block_in_backward() -> _Block | None:
    for frame in places.frames():
        if frame.f_code.co_name == "backward":
            node = places.first_argument(frame)
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                block: _Block | None = getattr(node, _FIRST_RUN, None)
                return block
    return None


def _told_to_forget_random_state() -> bool:
    for frame in places.frames():
        if "preserve_rng_state" in frame.f_code.co_varnames:
            return frame.f_locals.get("preserve_rng_state") is False
    return False


def _is_running_statistic(tensor: Any) -> bool:
    """BatchNorm saves them, and each run updates them, but its backward does not read them in training."""
    current_node = private_names.read(torch._C, "_current_autograd_node")
    if current_node is None or tensor.dim() != 1:
        return False
    node = current_node()
    return node is None or bool(re.search("BatchNorm|CompiledFunction", node.name()))


def _saves_running_statistic(tensor: Any) -> bool:
    """The same, asked in the forward. Before torch 2.0 a backward cannot tell which node is running."""
    if tensor.dim() != 1 or hasattr(torch._C, "_current_autograd_node"):
        return False
    return any(frame.f_code.co_name in ("batch_norm", "instance_norm") for frame in places.frames())


def _unbound(method: Any) -> Callable[..., Any]:
    """A class method as a function of its class. One in C, as in torch 1 and from 2.14, is that already."""
    function: Callable[..., Any] = getattr(method, "__func__", method)
    return function


class Recomputing:
    def __init__(self, journal: RankJournal) -> None:
        self._journal = journal
        self._running: list[_Block] = []
        self._origins: list[flow.Origin] = []
        self._worst: dict[tuple[str | None, float], float] = {}
        self._functions_seen = False

    def install(self, patches: Patches) -> None:
        with self._journal.watching("a checkpoint"):
            patches.around(torch.autograd.graph.saved_tensors_hooks, "__init__", self._hooks_built)
            apply = inspect.getattr_static(torch.autograd.Function, "apply")  # inherited from C before torch 2.0
            patches.replace(torch.autograd.Function, "apply", classmethod(intercept(_unbound(apply), self._apply)))
        for name in ("backward", "grad"):
            patches.around(torch.autograd, name, self._differentiate)

    @property
    def _wanted(self) -> bool:
        return self._journal.active and self._journal.trace.steps < _STEPS

    @property
    def watches_layers(self) -> bool:
        return bool(self._running) or (self._functions_seen and self._wanted)

    def expire(self) -> None:
        """Once the loss is whole: the recomputation may use what the first run left behind."""
        while self._origins:
            self._origins.pop().live = False

    def _report(self, block: _Block, error: float | None) -> None:
        bound = _COARSE_BOUND if block.coarse else _BOUND
        if error is not None and error > self._worst.get((block.location, bound), -1.0):
            self._worst[block.location, bound] = error
            self._journal.write(Recomputed(block.location, error, bound, block.forgets_random_state))

    # Hooks on saved tensors

    def _hooks_built(self, original: Callable[..., None], hooks: Any, /, *args: Any, **kwargs: Any) -> None:
        original(hooks, *args, **kwargs)
        pack = hooks.pack_hook
        name = f"{getattr(pack, '__module__', '')}.{getattr(pack, '__qualname__', '')}"
        # torch's hooks for the second run only carry its values over to those of the first.
        if self._wanted and _RECOMPUTES.search(name) and not re.search("_recomputation_hook|inner_pack", name):
            block = _Block(places.here(), forgets_random_state=_told_to_forget_random_state())
            hooks.pack_hook = intercept(pack, functools.partial(self._pack, block))
            hooks.unpack_hook = functools.partial(self._unpack, block, hooks.unpack_hook)

    def _pack(self, block: _Block, original: Callable[[Any], Any], tensor: Any) -> Any:
        inner = original(tensor)
        with self._journal.watching("a checkpoint"):
            if _has_values(tensor) and not _saves_running_statistic(tensor):
                value = _Value(tensor)
                block.coarse |= value.coarse
                return _Packed(inner, value)
        return inner

    def _unpack(self, block: _Block, original: Callable[[Any], Any], packed: Any) -> Any:
        if not isinstance(packed, _Packed):
            return original(packed)
        tensor = original(packed.inner)
        with self._journal.watching("a checkpoint"):
            if not _is_running_statistic(tensor):
                self._report(block, _distance(_values(tensor), [packed.value]))
        return tensor

    # Autograd Functions

    def _apply(self, original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._wanted or not torch.is_grad_enabled() or function.__module__.startswith("torch._"):
            return original(function, *args, **kwargs)
        block = _Block(places.here(), by_name=bool(_RECOMPUTES.search(function.__name__)))
        if block.by_name:
            report = functools.partial(self._journal.write, LeftCheckpoint(block.location))
            block.origin = flow.Origin(lambda attached: report, ends_at_detach=True)
            self._origins.append(block.origin)
        self._running.append(block)
        try:
            output = original(function, *args, **kwargs)
        finally:
            self._running.pop()
        if block.by_name or block.calls:
            with self._journal.watching("a checkpoint"):
                self._keep_first_run(block, output)
        return output

    def _keep_first_run(self, block: _Block, output: Any) -> None:
        flow.unmark(output, block.origin)
        block.outputs = _values(output)
        block.coarse |= any(value.coarse for value in block.outputs)
        for tensor in tensors_in(output):
            if isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
                block.forgets_random_state = getattr(tensor.grad_fn, "preserve_rng_state", None) is False
                setattr(tensor.grad_fn, _FIRST_RUN, block)
                self._functions_seen = True

    def call_layer(self, original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        block = None if layer._modules else self._running[-1] if self._running else _block_in_backward()
        if block is None:
            return original(layer, *args, **kwargs)
        call = _LayerCall(layer, [], [])
        with self._journal.watching("a checkpoint"):
            call.inputs = _values([args, kwargs])
        output = original(layer, *args, **kwargs)
        with self._journal.watching("a checkpoint"):
            call.outputs = _values(output)
            block.coarse |= any(value.coarse for value in call.outputs)
            if not self._running:
                self._compare_layer(block, call)
            else:
                block.calls.append(call)
                if block.origin and any(parameter.requires_grad for parameter in layer.parameters()):
                    flow.mark(output, block.origin)
        return output

    def _compare_layer(self, block: _Block, again: _LayerCall) -> None:
        block.calls_again += 1
        errors = []
        for first in block.calls:
            apart = _distance(again.inputs, first.inputs) if first.layer is again.layer else None
            error = _distance(again.outputs, first.outputs) if apart is not None and apart < _BOUND / 100 else None
            if error is not None:
                errors.append(error)
        self._report(block, min(errors, default=None))

    def _differentiate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        block = _block_in_backward() if self._functions_seen and self._wanted else None
        # Any other Function that calls autograd in its backward, as for a surrogate gradient, differs on purpose.
        if block and (block.by_name or block.calls_again == len(block.calls)):
            with self._journal.watching("a checkpoint"):
                roots = args[0] if args else kwargs.get("tensors", kwargs.get("outputs"))
                self._report(block, _distance(_values(roots), block.outputs))
        return original(*args, **kwargs)


# On the stack during the forward of every autograd Function. torch's own apply has no frame where it is C.
APPLYING_A_FUNCTION = Recomputing._apply.__code__
