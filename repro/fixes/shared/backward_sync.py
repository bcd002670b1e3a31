"""Syncing the parameters that a backward really reaches.

DDP settles in the forward what it will wait for: each parameter once, or those that lead to the output. A loss can
reach others, through an earlier forward or an output of another type, and so can a backward inside the backward, as in
any reentrant checkpoint. So DDP is prepared only when the backward starts, from the loss. Where the graph cannot show
what will be reached, the backward runs unsynced, and is synced after it.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Callable, Iterator

import torch
import torch.distributed as dist
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from .engine import Backwards, accumulator_of
from .patching import Cure, Patches
from .wrappers import (
    BEFORE_2_1,
    after_each_new_reducer,
    comm_hook_of,
    existing_wrappers,
    has_frozen_parameters,
    listen_for_gradients,
    marking_ready,
)

_POST_HOOKS = "_post_accumulate_grad_hooks"  # from torch 2.1
_syncs: weakref.WeakKeyDictionary[Any, _Sync] = weakref.WeakKeyDictionary()  # by reducer


class _Sync:
    """The backwards of one wrapper since its last synced forward. Parameters are known by their index."""

    def __init__(self, ddp: Any) -> None:
        self.wrapper: Any = weakref.ref(ddp)
        self.parameters, is_sparse = ddp._build_params_for_reducer()
        self.sparse = {index: parameter for index, parameter in enumerate(self.parameters) if is_sparse[index]}
        self.accumulators = set(map(accumulator_of, self.parameters))
        self.reached = listen_for_gradients(self.parameters, sync_what_is_reached.patches)
        self.synced: set[int] = set()
        self.plain_functions: set[type] = set()  # custom ones that were seen to start no backward of their own
        self.waiting = self.preparing = False
        # Before torch 2.1, the search forgets what a backward under no_sync has reached.
        self.forgets = BEFORE_2_1 and ddp.find_unused_parameters
        self.has_indices = not BEFORE_2_1 and not has_frozen_parameters(ddp)  # by which the reducer takes a parameter

    @contextlib.contextmanager
    def during(self, run: Callable[..., None], losses: Any, inputs: Any, graph: set[Any]) -> Iterator[None]:
        ddp, first, nested_before = self.wrapper(), self.waiting, _synced_backwards.nested
        again = not first and self.repeats_a_backward(ddp, graph)
        unfinished = not first and self.is_unfinished(ddp)
        functions = {type(node) for node in graph if isinstance(node, BackwardCFunction)}
        plain = functions <= self.plain_functions and not inputs and all(map(torch.is_tensor, losses))
        foreseen = first and plain and not self.forgets and not graph.isdisjoint(self.accumulators)
        self.waiting = False
        if foreseen:
            self.prepare(list(losses))
        # A comm hook need not average, so it must not be given a gradient twice.
        guarded = self.parameters if (again or unfinished) and comm_hook_of(ddp) else []
        earlier = [(parameter, parameter.grad.clone()) for parameter in guarded if parameter.grad is not None]
        yield
        reached = list(self.reached)
        if reached and (first or again or (unfinished and self.synced.isdisjoint(reached))):
            if not first and ddp._join_config.enable:
                raise sync_what_is_reached.refusal(
                    "Join syncs one backward after a forward. Add the losses up, or run a forward for each."
                )
            if not foreseen:
                _add_to_gradients(earlier, -1)
                self.sync(reached, run)
                _add_to_gradients(earlier, 1)
            self.synced.update(reached)
        self.waiting = first and not reached
        if reached and nested_before < _synced_backwards.nested:
            searched, static = _as_given(ddp)
            would_crash = not static and (searched or len(reached) > len(set(reached)))
            if would_crash and not hasattr(DistributedDataParallel, "_ddp_repro_ready_twice"):
                sync_what_is_reached.patches.replace(DistributedDataParallel, "_ddp_repro_ready_twice", True)
        elif reached and not inputs:
            self.plain_functions |= functions

    @contextlib.contextmanager
    def with_empty_sparse_gradients(self) -> Iterator[None]:
        """The reducer sends zeros for an unused dense parameter, but raises if a sparse gradient is missing."""
        sparse = self.sparse if self.wrapper().find_unused_parameters else {}
        lent = {index: parameter for index, parameter in sparse.items() if parameter.grad is None}
        for parameter in lent.values():
            parameter.grad = parameter.detach()[:0].to_sparse(1).sparse_resize_(parameter.shape, 1, 1)
        try:
            yield
        finally:
            for index, parameter in lent.items():
                if index not in self.reached and parameter.grad is not None and not parameter.grad._values().numel():
                    parameter.grad = None

    def repeats_a_backward(self, ddp: Any, graph: set[Any]) -> bool:
        """Whether it is a further one of a synced forward, as for each of two losses."""
        syncs = ddp.find_unused_parameters and ddp.require_backward_grad_sync
        return bool(syncs and any(self in node.metadata for node in graph))

    def is_unfinished(self, ddp: Any) -> bool:
        """Without the search, DDP waits for all parameters through as many backwards as that takes."""
        would_wait = ddp.find_unused_parameters and not any(_as_given(ddp)) and ddp.require_forward_param_sync
        return bool(would_wait and 0 < len(self.synced) < len(self.parameters))

    def prepare(self, roots: list[Any]) -> None:
        self.preparing = True
        try:
            self.wrapper().reducer.prepare_for_backward(roots)
        finally:
            self.preparing = False

    def sync(self, reached: list[int], run: Callable[..., None]) -> None:
        forgotten = {index for index, p in enumerate(self.parameters) if self.forgets and p.grad is not None}
        parameters = {index: self.parameters[index] for index in [*reached, *sorted(forgotten - set(self.sparse))]}
        with contextlib.ExitStack() as afterwards:
            for parameter in parameters.values():
                afterwards.callback(parameter.requires_grad_, parameter.requires_grad)  # it may be frozen by now
                parameter.requires_grad_()
            root = _leading_to(list(parameters.values()))
            if self.has_indices:
                return run(marking_ready(self.wrapper().reducer, parameters, root))
            for parameter in parameters.values():  # a real backward, then. The script's hooks have had this gradient.
                for hooks in filter(None, [parameter._backward_hooks, getattr(parameter, _POST_HOOKS, None)]):
                    afterwards.callback(hooks.update, dict(hooks))
                    hooks.clear()
            self.prepare([root])
            run(root)

    def catch_up(self, *gradients: Any) -> None:
        """For a backward that goes round torch's own entry point, as that of distributed autograd does."""
        if self.waiting and all(_synced_backwards.open):
            self.waiting = False
            self.prepare([_leading_to(self.parameters)])


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parameter: Any, later: Any) -> Any:
        return torch.zeros((), device=parameter.device)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return None, None


def _leading_to(parameters: list[Any]) -> Any:
    """Its backward runs the reducer's hooks in this order, which DDP sorts its buckets by, and changes no gradient."""
    root = None
    with torch.enable_grad():
        for parameter in reversed(parameters):
            root = _NoGradient.apply(parameter, root)
    return root


def _as_given(ddp: Any) -> tuple[bool, bool]:
    """find_unused_parameters and static_graph, before any workaround changed them."""
    return getattr(ddp, "_ddp_repro_given", (ddp.find_unused_parameters, ddp.static_graph))


@torch.no_grad()
def _add_to_gradients(amounts: list[tuple[Any, Any]], sign: int) -> None:
    for parameter, amount in amounts:
        if parameter.grad is not None:  # a hook may have stepped the optimizer
            parameter.grad.add_(amount, alpha=sign)


def _graph_of(losses: Any) -> set[Any]:
    nodes = [loss.grad_fn if torch.is_tensor(loss) else loss.node for loss in losses]
    graph = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in graph:
            graph.add(node)
            nodes.extend(following for following, _ in node.next_functions)
    return graph


def _run_and_sync(run: Callable[..., None], losses: Any, inputs: Any) -> None:
    for sync in _syncs.values():
        sync.reached.clear()
    syncs = [sync for sync in _syncs.values() if sync.wrapper() is not None and not sync.wrapper().static_graph]
    graph = _graph_of(losses) if syncs else set()
    with contextlib.ExitStack() as stack:
        for sync in syncs:
            stack.enter_context(sync.with_empty_sparse_gradients())
            stack.enter_context(sync.during(run, losses, inputs, graph))
        run()


_synced_backwards = Backwards(_run_and_sync)


def _wait_for_the_backward(original: Callable[..., None], reducer: Any, outputs: Any) -> None:
    sync = _syncs.get(reducer)
    if sync is None or sync.preparing or _synced_backwards.open or sync.wrapper().static_graph:
        return original(reducer, outputs)
    sync.waiting, sync.synced = True, set()
    for node in filter(None, (output.grad_fn for output in outputs)):
        node.metadata[sync] = True
        node.register_hook(sync.catch_up)


def _let_go() -> None:
    while _syncs:
        _syncs.popitem()[1].catch_up()


@Cure
def sync_what_is_reached(patches: Patches) -> None:
    patches.callback(_let_go)
    patches.around(dist.Reducer, "prepare_for_backward", _wait_for_the_backward)
    _synced_backwards.install(patches)
    after_each_new_reducer(patches, lambda ddp: _syncs.update({ddp.reducer: _Sync(ddp)}))
    _syncs.update({ddp.reducer: _Sync(ddp) for ddp in existing_wrappers()})
