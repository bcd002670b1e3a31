"""Compares what a backward computes again with what the forward computed. Only then is the gradient the loss's own.

What counts is a block's result, in the rows that get a gradient. Its inner values may hold padding that is never
initialised and never read. Results are seen in torch's ``checkpoint``, and in any autograd Function whose backward
runs its block again.

A non-reentrant checkpoint stops recomputing before it has a result. So the tensors that it saves are compared, and
once one differs, the checkpoints of the next steps are made to run to their end.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
from dataclasses import dataclass, field
from typing import Any, Callable

import torch

from ...core.events.reference import Compared, LeftCheckpoint, Recomputed
from ...record import private_names
from ...record.interception import intercept
from ...record.recorder import Patches
from . import flow, places
from .imports import after_import
from .journal import RankJournal
from .sketch import sketch, tensors_in

_STEPS = 3  # it costs two passes over every activation, and a block that is not repeatable shows at once
# Kernels that add in any order, and those that differ with and without a gradient, stay far below these.
_BOUND = 1e-3
_LOW_PRECISION_BOUND = 3e-2
_FIRST_RUN = "_ddp_repro_first_run"
_SUSPECTED = "ddp-repro/recomputed/"  # in the job's store, before the number of a step


def _past_dispatch_modes() -> Any:
    """A selective checkpoint replays the operations of its forward, and would take ours for them."""
    guard: Any = getattr(torch._C, "_DisableTorchDispatch", None)
    return guard() if hasattr(guard, "__enter__") else contextlib.nullcontext()  # older releases have no such mode


class _Value:
    """What is kept of a tensor: a sketch, or ``by_row`` one number for each row."""

    def __init__(self, tensor: Any, by_row: bool = False) -> None:
        self.shape, self.low_precision = tensor.shape, tensor.dtype in (torch.float16, torch.bfloat16)
        self.read: Any = None
        with torch.no_grad(), _past_dispatch_modes():
            plain = tensor.detach()
            plain = plain.nan_to_num(0, 0, 0) if plain.is_floating_point() else plain
            if by_row and plain.dim() > 1 and plain.is_floating_point():
                weights = torch.arange(1.0, plain.shape[-1] + 1, device=plain.device).square().sin()
                self.numbers = (plain * weights).sum(-1).nan_to_num(0, 0, 0).double()
                if tensor.requires_grad:
                    tensor.register_hook(self._gradient_arrived)
            else:
                self.numbers = sketch(plain).nan_to_num(0, 0, 0).double()

    def _gradient_arrived(self, gradient: Any) -> None:
        with contextlib.suppress(Exception):  # then all rows are compared
            self.read = gradient.ne(0).any(-1)

    def distance(self, first: _Value) -> float:
        read = ... if first.read is None else first.read
        with _past_dispatch_modes():
            ours, theirs = self.numbers[read], first.numbers[read]
            size = float(torch.maximum(ours.norm(), theirs.norm()))
            return float((ours - theirs).norm()) / size if size else 0.0


def _has_values(tensor: Any) -> bool:
    """Kernels save workspaces as bytes and seeds as single integers, and leave both unset if they need none."""
    plain = tensor.layout == torch.strided and not getattr(tensor, "is_nested", False) and not tensor.is_meta
    workspace = tensor.dtype == torch.uint8 or (tensor.numel() <= 2 and not tensor.is_floating_point())
    eight_bit_float = tensor.is_floating_point() and tensor.element_size() == 1
    ordinary = type(tensor) is torch.Tensor or flow.is_marked(tensor)  # a parameter is not computed
    if not ordinary or not plain or workspace or eight_bit_float or not tensor.numel():
        return False
    return not hasattr(tensor, "untyped_storage") or bool(tensor.untyped_storage().nbytes())  # FSDP frees storage


def _values(tensors: Any, by_row: bool = False) -> list[_Value]:
    local = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors_in(tensors)]  # of a DTensor
    return [_Value(tensor, by_row) for tensor in local if _has_values(tensor)]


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
    """The first run of something that a backward may run again. ``outputs`` is ``None`` until that has ended."""

    location: str | None
    forgets_random_state: bool = False
    low_precision: bool = False
    outputs: list[_Value] | None = None
    calls: list[_LayerCall] = field(default_factory=list)
    calls_again: int = 0
    origin: flow.Origin | None = None


@dataclass(frozen=True)
class _Packed:
    inner: Any
    value: _Value


def _block_in_backward() -> _Block | None:
    for frame in places.frames():
        if frame.f_code.co_name in ("apply", "apply_boxed", "backward"):  # torch's own methods of the node
            node = places.first_argument(frame)
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                block: _Block | None = getattr(node, _FIRST_RUN, None)
                return block
    return None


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
        self._running: list[_Block] = []  # the Functions in their forward
        self._checkpoint: _Block | None = None  # torch's, in its forward
        self._origins: list[flow.Origin] = []
        self._worst: dict[tuple[object, ...], float] = {}
        self._functions_seen = self._unpacking = self._suspects = False
        self._steps_asked = 0

    def install(self, patches: Patches) -> None:
        with self._journal.watching("a checkpoint"):
            patches.around(torch.autograd.graph.saved_tensors_hooks, "__init__", self._hooks_built)
            apply = inspect.getattr_static(torch.autograd.Function, "apply")  # inherited from C before torch 2.0
            patches.replace(torch.autograd.Function, "apply", classmethod(intercept(_unbound(apply), self._apply)))
        home = "torch.utils.checkpoint"
        after_import(home, lambda: patches.around(sys.modules[home], "checkpoint", self._run_checkpoint))
        for name in ("backward", "grad"):
            patches.around(torch.autograd, name, self._differentiate)

    @property
    def _wanted(self) -> bool:
        return self._journal.active and self._journal.trace.steps < (2 * _STEPS if self._suspects else _STEPS)

    @property
    def watches_layers(self) -> bool:
        return bool(self._running) or (self._functions_seen and self._wanted)

    def expire(self) -> None:
        """Once the loss is whole: the recomputation may use what the first run left behind."""
        while self._origins:
            self._origins.pop().live = False

    def _report(self, block: _Block, compared: Compared, error: float | None) -> None:
        if error is None:
            compared, error = Compared.NOTHING, 0.0
        bound = _LOW_PRECISION_BOUND if block.low_precision else _BOUND
        if error > self._worst.get((block.location, compared, bound), -1.0):
            self._worst[block.location, compared, bound] = error
            self._journal.write(Recomputed(block.location, error, bound, block.forgets_random_state, compared))
            if compared is Compared.OTHER and error > bound:
                self._add_suspicions(self._journal.trace.steps, 1)

    def _keep_outputs(self, block: _Block, output: Any) -> None:
        block.outputs = _values(output, by_row=True)
        block.low_precision |= any(value.low_precision for value in block.outputs)

    # torch's checkpoint

    def _add_suspicions(self, step: int, count: int) -> int:
        """The end of a block may hold a collective, so all ranks must run it or none. They agree through the store."""
        distributed = torch.distributed.distributed_c10d
        return int(distributed._get_default_store().add(f"{_SUSPECTED}{step}", count))

    def _run_checkpoint(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._journal.watching("a checkpoint"):
            while self._journal.active and self._steps_asked < min(self._journal.trace.steps, _STEPS):
                self._suspects |= bool(self._add_suspicions(self._steps_asked, 0))
                self._steps_asked += 1
        if not args or not self._wanted or not torch.is_grad_enabled():
            return original(*args, **kwargs)
        block = _Block(places.here(), forgets_random_state=kwargs.get("preserve_rng_state") is False)
        early_stop = getattr(sys.modules["torch.utils.checkpoint"], "set_checkpoint_early_stop", None)  # from 2.1
        function = intercept(functools.partial(args[0]), functools.partial(self._run_block, block))
        outer, self._checkpoint = self._checkpoint, block
        try:
            with early_stop(False) if early_stop and self._suspects else contextlib.nullcontext():
                output = original(function, *args[1:], **kwargs)
        finally:
            self._checkpoint = outer
        with self._journal.watching("a checkpoint"):
            self._keep_outputs(block, output)
        return output

    def _run_block(self, block: _Block, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if block.outputs is not None:
            with self._journal.watching("a checkpoint"):
                self._report(block, Compared.RESULT, _distance(_values(output, by_row=True), block.outputs))
        return output

    # Hooks on saved tensors

    def _hooks_built(self, original: Callable[..., None], hooks: Any, /, *args: Any, **kwargs: Any) -> None:
        original(hooks, *args, **kwargs)
        pack, unpack = hooks.pack_hook, hooks.unpack_hook
        # Those of a second run only carry its values over to the first. The compiler inlines hooks that are modules.
        if not self._wanted or self._unpacking or isinstance(pack, torch.nn.Module) or pack is torch.Tensor.detach:
            return
        # Other hooks than torch's checkpoint may offload in fewer bits.
        block = self._checkpoint or _Block(places.here(), low_precision=True)
        hooks.pack_hook = intercept(pack, functools.partial(self._pack, block))
        hooks.unpack_hook = functools.partial(self._unpack, block, unpack)

    def _pack(self, block: _Block, original: Callable[[Any], Any], tensor: Any) -> Any:
        value = None
        with self._journal.watching("a checkpoint"):
            if self._wanted and _has_values(tensor) and not _saves_running_statistic(tensor):
                value = _Value(tensor)
                block.low_precision |= value.low_precision
        return _Packed(original(tensor), value) if value else original(tensor)

    def _unpack(self, block: _Block, original: Callable[[Any], Any], packed: Any) -> Any:
        outer, self._unpacking = self._unpacking, True
        try:
            tensor = original(packed.inner if isinstance(packed, _Packed) else packed)
        finally:
            self._unpacking = outer
        with self._journal.watching("a checkpoint"):
            if isinstance(packed, _Packed) and not _is_running_statistic(tensor):
                self._report(block, Compared.OTHER, _distance(_values(tensor), [packed.value]))
        return tensor

    # Autograd Functions

    def _apply(self, original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._wanted or not torch.is_grad_enabled() or function.__module__.startswith("torch._"):
            return original(function, *args, **kwargs)
        block = _Block(places.here())
        if any(callable(argument) and not isinstance(argument, type) for argument in args):  # it is given a block
            report = functools.partial(self._journal.write, LeftCheckpoint(block.location))
            block.origin = flow.Origin(lambda attached: report, ends_at_detach=True)
            self._origins.append(block.origin)
        self._running.append(block)
        try:
            output = original(function, *args, **kwargs)
        finally:
            self._running.pop()
        if block.origin or block.calls:
            with self._journal.watching("a checkpoint"):
                self._keep_first_run(block, output)
        return output

    def _keep_first_run(self, block: _Block, output: Any) -> None:
        flow.unmark(output, block.origin)
        self._keep_outputs(block, output)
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
            block.low_precision |= any(value.low_precision for value in call.outputs)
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
        if errors:
            self._report(block, Compared.LAYER, min(errors))

    def _differentiate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        block = _block_in_backward() if self._functions_seen and self._wanted else None
        if block and block.outputs is not None:
            with self._journal.watching("a checkpoint"):
                roots = args[0] if args else kwargs.get("tensors", kwargs.get("outputs"))
                # Unless it has called the same layers, it may differentiate a part of its block, or a surrogate.
                compared = Compared.RESULT if block.calls_again == len(block.calls) > 0 else Compared.OTHER
                if block.origin or block.calls_again:
                    self._report(block, compared, _distance(_values(roots, by_row=True), block.outputs))
        return original(*args, **kwargs)


# On the stack during the forward of every autograd Function. torch's own apply has no frame where it is C.
APPLYING_A_FUNCTION = Recomputing._apply.__code__
