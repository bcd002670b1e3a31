"""Watches the script's own collectives: for progress, and for values that cross ranks without their gradient."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist

from ...core.events.backward import GradientDropped
from ...record import private_names
from ...record.recorder import Patches
from . import flow, places
from .journal import RankJournal
from .recomputing import APPLYING_A_FUNCTION
from .sketch import tensors_in

_GATHERS = ("all_gather", "all_gather_into_tensor", "all_gather_single", "_all_gather_base")
_OTHERS = (
    "all_reduce", "reduce", "broadcast", "barrier", "gather", "scatter", "reduce_scatter", "reduce_scatter_tensor",
    "reduce_scatter_single", "all_to_all", "all_to_all_single", "all_gather_object", "broadcast_object_list",
    "send", "recv", "batch_isend_irecv",
)  # fmt: skip
_INPUT_NAMES = ("tensor", "input_tensor")
_OUTPUT_NAMES = ("tensor_list", "output_tensor")
_HOMES_OF_FSDP = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")
_FRAMES_TO_THE_CALLER = 6  # past our own
_SCALE_TOLERANCE = 0.02  # a few roundings in bfloat16


def _argument(args: Any, kwargs: Any, position: int, names: tuple[str, ...]) -> Any:
    if len(args) > position:
        return args[position]
    for name in names:
        if name in kwargs:
            return kwargs[name]
    return None


def _enclosing_function() -> tuple[bool, Any]:
    """Whether the forward of an autograd Function is running, and its node."""
    for frame in places.frames():
        if frame.f_code.co_name == "forward":
            inner = places.first_argument(frame)
            if isinstance(inner, torch.autograd.function.BackwardCFunction):
                # A checkpoint is a Function too, but says nothing about the collectives within it.
                return True, None if "Checkpoint" in type(inner).__name__ else inner
        elif frame.f_code is APPLYING_A_FUNCTION:
            return True, None
    return False, None


def _before_backward(node: Any, hook: Callable[[Any], None]) -> None:
    if private_names.release() >= (2, 0):
        node.register_prehook(hook)
        return
    # Older nodes take no such hook, but autograd looks ``apply`` up on the node. A strong reference would be a cycle.
    reference = weakref.ref(node)

    def apply(*incoming: Any) -> Any:
        hook(incoming)
        return torch.autograd.function.BackwardCFunction.apply(reference(), *incoming)

    node.apply = apply


def _is_fsdps_own() -> bool:
    """FSDP gathers weights and reduces gradients through the same functions as a script."""
    nearest = itertools.islice(places.frames(), _FRAMES_TO_THE_CALLER)
    callers = [frame for frame in nearest if not places.ours(frame.f_code.co_filename)]
    return bool(callers) and str(callers[0].f_globals.get("__name__")).startswith(_HOMES_OF_FSDP)


def _has_twin(tensor: Any, others: list[Any]) -> bool:
    for other in others:
        alike = (other.shape, other.dtype, other.device) == (tensor.shape, tensor.dtype, tensor.device)
        if alike and torch.equal(other, tensor):
            return True
    return False


class Collectives:
    def __init__(self, journal: RankJournal) -> None:
        self._journal = journal
        self._origins: list[flow.Origin] = []
        self._calls = 0
        self.used: dict[str, str | None] = {}  # since the last backward, with the first line that called each

    def install(self, patches: Patches) -> None:
        for name in (*_GATHERS, *_OTHERS):
            if hasattr(dist, name):
                patches.around(dist, name, functools.partial(self._call, name))

    def expire(self) -> None:
        """Values from an earlier step are constants in one process too."""
        while self._origins:
            self._origins.pop().live = False

    def _call(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        journal = self._journal
        if not journal.active:
            return original(*args, **kwargs)
        self._calls += 1
        journal.advance()
        scripts_own = not _is_fsdps_own()
        if scripts_own and name not in self.used:
            self.used[name] = places.here()
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            journal.raised(error, final=False)
            raise
        if not scripts_own:
            return result
        with journal.watching("collectives"):
            if name in _GATHERS:
                self._follow(name, _argument(args, kwargs, 1, _INPUT_NAMES), _argument(args, kwargs, 0, _OUTPUT_NAMES))
            elif name == "all_reduce" and _argument(args, kwargs, 1, ("op",)) in (None, dist.ReduceOp.SUM):
                self._follow(name, _argument(args, kwargs, 0, _INPUT_NAMES), None)
        return result

    def _follow(self, name: str, source: Any, gathered: Any) -> None:
        if not isinstance(source, torch.Tensor) or not source.is_floating_point():
            return
        if gathered is None and source.grad_fn is None:
            return
        location = places.here()

        def report(scalar: bool = False, scaled: bool = False) -> None:
            self._journal.write(GradientDropped(name, location, scalar, scaled))

        within, node = _enclosing_function()
        if within:
            if node is not None:
                self._follow_function(node, report)
        elif gathered is None:
            scalar = source.numel() == 1
            source.register_hook(lambda gradient: report(scalar=scalar))
        else:
            self._follow_gather(source.detach(), source.requires_grad, gathered, report)

    def _follow_gather(self, own: Any, had_gradient: bool, gathered: Any, report: Callable[..., None]) -> None:
        def entered(attached: list[Any]) -> Callable[[], None] | None:
            # A tensor that was detached first is a constant on purpose, unless its live twin is put back.
            return report if had_gradient or _has_twin(own, attached) else None

        if had_gradient or own.numel() > 1:
            self._origins.append(flow.Origin(entered, ends_at_detach=True))
            flow.mark(gathered, self._origins[-1])

    def _follow_function(self, node: Any, report: Callable[..., None]) -> None:
        """A hand-written backward must send gradients home, or scale its own share by the number of ranks."""
        calls = [0]

        def before(incoming: Any) -> None:
            calls[0] = self._calls

        def after(outgoing: Any, incoming: Any) -> None:
            with self._journal.watching("collectives"):
                world, rank = dist.get_world_size(), dist.get_rank()
                sent, received = list(tensors_in(outgoing)), list(tensors_in(incoming))
                if calls[0] != self._calls or not sent or not received:
                    return
                whole = torch.cat([tensor.flatten() for tensor in received]).float()
                share = whole if whole.numel() == sent[0].numel() else whole.tensor_split(world)[rank]
                scaled = math.isclose(
                    float(sent[0].float().norm()), world * float(share.norm()), rel_tol=_SCALE_TOLERANCE
                )
                report(scaled=scaled)

        _before_backward(node, before)
        node.register_hook(after)
