"""Watches the script's own collectives: which carry activations between ranks, and whether gradients come back."""

from __future__ import annotations

import functools
import math
import sys
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist

from ...core.events.backward import GatherInLoss, GradientDropped
from ...core.events.sharding import Exchanged
from ...core.events.updates import Summed
from ...record import private_names
from ...record.recorder import Patches
from . import flow, places
from .forwards import Forwards
from .imports import after_import
from .journal import RankJournal
from .recomputing import APPLYING_A_FUNCTION
from .sketch import tensors_in
from .tensors import local

_GATHERS = ("all_gather", "all_gather_into_tensor", "all_gather_single", "_all_gather_base")
_OTHERS = (
    "all_reduce", "reduce", "broadcast", "barrier", "gather", "scatter", "reduce_scatter", "reduce_scatter_tensor",
    "reduce_scatter_single", "all_to_all", "all_to_all_single", "all_gather_object", "broadcast_object_list",
    "batch_isend_irecv",
)  # fmt: skip
# What DTensor and torch's context parallelism call in their place.
_FUNCTIONAL = "torch.distributed._functional_collectives"
_FUNCTIONAL_NAMES = (
    "all_gather_single", "all_gather_tensor", "all_reduce", "all_to_all_single", "reduce_scatter_single",
    "reduce_scatter_tensor",
)  # fmt: skip
_INPUT_NAMES = ("tensor", "input_tensor")
_OUTPUT_NAMES = ("tensor_list", "output_tensor")
# They gather weights and reduce gradients through the same functions as a script.
_STRATEGIES = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp", "deepspeed.runtime")
_WRAPPERS = ("deepspeed.comm", "deepspeed.utils", "torch.distributed.c10d_logger", "torch._dynamo")
_MOST_SUMS = 8  # between a backward and its step
_LARGEST_SUM = 1024  # a norm, or one for each parameter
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


def _calling_module() -> str:
    for frame in places.frames():
        name = str(frame.f_globals.get("__name__"))
        if not places.ours(frame.f_code.co_filename) and not name.startswith(_WRAPPERS):
            return name
    return ""


def _has_equal(tensor: Any, others: list[Any]) -> bool:
    for other in others:
        alike = (other.shape, other.dtype, other.device) == (tensor.shape, tensor.dtype, tensor.device)
        if alike and torch.equal(other, tensor):
            return True
    return False


class Collectives:
    """``used`` has the first line that called each since the last backward. ``exchanges`` counts those of a forward."""

    def __init__(self, journal: RankJournal, forwards: Forwards) -> None:
        self._journal, self._forwards = journal, forwards
        self._origins: list[flow.Origin] = []
        self._told: set[Exchanged | GatherInLoss] = set()
        self._calls = self.exchanges = 0
        self.used: dict[str, str | None] = {}
        self.sums: list[Summed] = []

    def install(self, patches: Patches) -> None:
        for name in (*_GATHERS, *_OTHERS):
            if hasattr(dist, name):
                patches.around(dist, name, functools.partial(self._call, name))
        for name in ("send", "recv"):  # not isend and irecv, which torch knows by their identity
            patches.around(dist.ProcessGroup, name, self._point_to_point)
        after_import(_FUNCTIONAL, functools.partial(self._install_functional, patches))

    def _install_functional(self, patches: Patches) -> None:
        for name in filter(vars(sys.modules[_FUNCTIONAL]).__contains__, _FUNCTIONAL_NAMES):
            patches.around(sys.modules[_FUNCTIONAL], name, functools.partial(self._functional, name))

    @property
    def cuts_the_forward(self) -> bool:
        return any(isinstance(event, Exchanged) for event in self._told)

    @property
    def sends(self) -> bool:
        return any(isinstance(event, Exchanged) and event.peer is not None for event in self._told)

    def backward_ended(self) -> None:
        self.used, self.sums = {}, []

    def expire(self) -> None:
        """Values from an earlier step are constants in one process too."""
        while self._origins:
            self._origins.pop().live = False

    def _tell_once(self, event: Exchanged | GatherInLoss) -> None:
        if event not in self._told and self._journal.active:
            self._told.add(event)
            self._journal.write(event)

    def _note_exchange(self, name: str, arguments: Any, by_dtensor: bool = False) -> None:
        """Values of the forward cross ranks if they have a gradient, or if a model or a Function sends them."""
        sent = [tensor for tensor in tensors_in(arguments) if tensor.is_floating_point() and tensor.numel() > 1]
        if not sent or self._forwards.in_backward or name == "broadcast":
            return
        in_a_model = self._forwards.in_a_model and torch.is_grad_enabled()
        if in_a_model or any(tensor.grad_fn is not None for tensor in sent) or _enclosing_function()[0]:
            self.exchanges += "all_to_all" not in name  # routing may drop tokens on purpose
            self._tell_once(Exchanged(name, max(tensor.dim() for tensor in sent), by_dtensor=by_dtensor))

    def _functional(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._journal.watching("collectives"):
            caller = _calling_module()
            if not caller.startswith(_STRATEGIES):
                by_dtensor = caller.startswith("torch.distributed.tensor") and "experimental" not in caller
                self._note_exchange(name, args[:1], by_dtensor)
        return original(*args, **kwargs)

    def _point_to_point(self, original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._journal.watching("collectives"):
            if len(args) > 1 and args[0][0].is_floating_point():
                ranks = list(dist.distributed_c10d._pg_group_ranks.get(group, range(dist.get_world_size())))
                self._tell_once(Exchanged("send", peer=int(ranks[args[1]])))
        return original(group, *args, **kwargs)

    def _call(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        journal, caller = self._journal, _calling_module()
        scripts_own = not caller.startswith(_STRATEGIES) and not self._forwards.captures_a_graph()
        if scripts_own and name != "batch_isend_irecv":
            with journal.watching("collectives"):
                self._note_exchange(name, [args, kwargs])
        if not journal.active:
            return original(*args, **kwargs)
        self._calls += 1
        journal.advance()
        summing = name == "all_reduce" and _argument(args, kwargs, 1, ("op",)) in (None, dist.ReduceOp.SUM)
        if scripts_own:
            self.used.setdefault(name, places.here())
            if summing and len(self.sums) < _MOST_SUMS and places.is_users(places.caller()):
                self._note_sum(_argument(args, kwargs, 0, _INPUT_NAMES))
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            journal.raised(error, final=False)
            raise
        with journal.watching("collectives"):
            if scripts_own and name in _GATHERS:
                self._follow(name, _argument(args, kwargs, 1, _INPUT_NAMES), _argument(args, kwargs, 0, _OUTPUT_NAMES))
            elif scripts_own and summing:
                self._follow(name, _argument(args, kwargs, 0, _INPUT_NAMES), None)
        return result

    def _note_sum(self, tensor: Any) -> None:
        with self._journal.watching("collectives"):
            plain = local(tensor).detach()
            if plain.is_floating_point() and plain.numel() <= _LARGEST_SUM and not plain.is_sparse:
                self.sums.append(Summed(places.here(), tuple(plain.flatten().tolist())))

    def _follow(self, name: str, source: Any, gathered: Any) -> None:
        if not isinstance(source, torch.Tensor) or not source.is_floating_point():
            return
        within, node = _enclosing_function()
        if gathered is None and source.grad_fn is None and node is None:
            return
        location, features = places.here(), gathered is not None and source.dim() > 1

        def report(scalar: bool = False, scaled: bool = False) -> None:
            self._journal.write(GradientDropped(name, location, scalar, scaled))

        def in_loss() -> None:
            if features:
                self._tell_once(GatherInLoss(location))

        if within:
            if node is not None:
                self._follow_function(node, report, in_loss, summed=gathered is None)
        elif gathered is None:
            scalar = source.numel() == 1
            source.register_hook(lambda gradient: report(scalar=scalar))
        else:
            self._follow_gather(source.detach(), source.requires_grad, gathered, report, in_loss)

    def _follow_gather(
        self, own: Any, had_gradient: bool, gathered: Any, report: Callable[..., None], in_loss: Callable[[], None]
    ) -> None:
        def dropped() -> None:
            in_loss()
            report()

        def entered(attached: list[Any]) -> Callable[[], None]:
            # A tensor that was detached first is a constant on purpose, unless the one that it came from is put back.
            return dropped if had_gradient or _has_equal(own, attached) else in_loss

        if had_gradient or own.numel() > 1:
            self._origins.append(flow.Origin(entered, ends_at_detach=True))
            flow.mark(gathered, self._origins[-1])

    def _follow_function(
        self, node: Any, report: Callable[..., None], in_loss: Callable[[], None], summed: bool
    ) -> None:
        """A hand-written backward must send gradients home, or scale its own share by the number of ranks."""
        calls = [0]

        def before(incoming: Any) -> None:
            calls[0] = self._calls
            in_loss()

        def after(outgoing: Any, incoming: Any) -> None:
            with self._journal.watching("collectives"):
                world, rank = dist.get_world_size(), dist.get_rank()
                sent, received = list(tensors_in(outgoing)), list(tensors_in(incoming))
                if calls[0] != self._calls or not sent or not received:
                    return
                whole = torch.cat([tensor.flatten() for tensor in received]).float()
                if summed:  # only a backward that hands its gradient on as it is can be seen to leave the others' out
                    as_it_is = whole.numel() == sent[0].numel() and torch.equal(whole, sent[0].flatten().float())
                    report(scalar=whole.numel() == 1, scaled=not as_it_is)
                    return
                share = whole if whole.numel() == sent[0].numel() else whole.tensor_split(world)[rank]
                scaled = math.isclose(
                    float(sent[0].float().norm()), world * float(share.norm()), rel_tol=_SCALE_TOLERANCE
                )
                report(scaled=scaled)

        _before_backward(node, before)
        node.register_hook(after)
