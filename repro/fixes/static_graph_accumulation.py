"""Fix for static-graph-accumulation.

With static_graph=True, DDP learns the graph in its first backward and all-reduces at its end, even under no_sync,
where the reducer was never prepared, and crashes. Only putting that all-reduce off is wrong: the reducer counts the
unsynced hooks too, and ranks diverge from the second step. So the reducer is told of static_graph at the first synced
backward, and learns from that one alone.

Upstream: https://github.com/Lightning-AI/pytorch-lightning/issues/19354
Versions: torch 1.11 and later.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .shared.engine import Backwards
from .shared.patching import Cure, Patches, apply_and_undo
from .shared.wrappers import (
    BEFORE_2_1,
    after_each_new_reducer,
    existing_wrappers,
    has_a_gradient,
    listen_for_gradients,
    renew_reducer,
)

_CHANGED = (
    "Your training graph has changed in this iteration or under no_sync, which static_graph=True forbids. "
    "Replace it with find_unused_parameters=True, as the workaround for static-graph-changed does."
)
_SECOND_BACKWARD = "DDP syncs one backward after a forward. Add the losses up, or run a forward before each backward."
_graphs: weakref.WeakKeyDictionary[Any, _Graph] = weakref.WeakKeyDictionary()  # by reducer


class _Graph:
    """Stands in for four methods of one reducer, from its wrapper's static_graph until it has learnt the graph."""

    def __init__(self, ddp: Any) -> None:
        self.wrapper: Any = weakref.ref(ddp)
        self.parameters = ddp._build_params_for_reducer()[0]
        self.learning = self.told = self.prepared = self.accumulates = False
        self.reached: list[int] = []
        self.used: set[int] = set()  # on this rank
        self.unused: list[Any] = []  # on all ranks

    def _set_static_graph(self, original: Callable[..., None], reducer: Any) -> None:
        self.learning = True
        self.reached = listen_for_gradients(self.parameters, learn_from_a_synced_backward.patches)
        self.update_wrapper()  # the copy of a trained wrapper believes that it has learnt

    def prepare_for_forward(self, original: Callable[..., None], reducer: Any) -> None:
        if not self.learning:  # this counts an iteration, and a reducer that has counted one cannot turn static
            original(reducer)

    def prepare_for_backward(self, original: Callable[..., None], reducer: Any, outputs: Any) -> None:
        if self.learning and not self.told:
            del _graphs[reducer]  # so that these calls get through
            reducer._set_static_graph()
            self.wrapper().logger._set_static_graph()
            reducer.prepare_for_forward()
            _graphs[reducer], self.told = self, True
        self.prepared = True
        original(reducer, outputs)

    def _delay_all_reduce(self, original: Callable[..., None], reducer: Any) -> None:
        """DDP and Lightning ask for this after the first backward() or grad(), synced or not. end_backward() knows."""
        if self.learning and self.told and not _static_backwards.open:
            original(reducer)
            self.learning = False
            users = reducer._get_local_used_map().tolist()  # by now, the sum over all ranks
            self.unused = [parameter for parameter, count in zip(self.parameters, users) if not count]
            if BEFORE_2_1:  # there only a forward ends the iteration, and another backward may come first
                reducer.prepare_for_forward()
        self.update_wrapper()

    def update_wrapper(self) -> None:
        if BEFORE_2_1:
            self.wrapper().num_iterations = 0 if self.learning else 2
        else:
            self.wrapper()._static_graph_delay_allreduce_enqueued = not self.learning

    def end_backward(self, ddp: Any) -> None:
        synced, self.prepared = self.prepared, False
        reached = set(self.reached)
        self.reached.clear()
        self.accumulates |= not ddp.require_forward_param_sync  # which says that the last forward was a synced one
        if synced and self.learning:
            self.used = reached
            ddp.reducer._delay_all_reduce()
        # The crash hid these faults. Each would let the next update run on gradients that are not synced.
        if self.accumulates and not synced and ddp.require_forward_param_sync:
            raise learn_from_a_synced_backward.refusal(_SECOND_BACKWARD)
        if self.accumulates and synced and (self.used - reached or any(map(has_a_gradient, self.unused))):
            raise learn_from_a_synced_backward.refusal(_CHANGED)


def _static_backward(run: Callable[[], None], losses: Any, inputs: Any) -> None:
    try:
        run()
    except RuntimeError as error:
        if "training graph has changed" not in str(error):
            raise
        raise learn_from_a_synced_backward.refusal(_CHANGED) from error
    for graph in list(_graphs.values()):
        if graph.reached and graph.wrapper() is not None:
            graph.end_backward(graph.wrapper())


_static_backwards = Backwards(_static_backward)


def _refuse_an_early_join(original: Callable[..., None], ddp: Any) -> None:
    if ddp.reducer in _graphs and _graphs[ddp.reducer].learning:
        raise learn_from_a_synced_backward.refusal(
            "this rank ran out of inputs before the first synced backward, where static_graph=True learns the graph. "
            "Give every rank one whole step, or turn static_graph off."
        )
    original(ddp)


def _stand_in(method: str, original: Callable[..., None], reducer: Any, *args: Any) -> None:
    if reducer not in _graphs:
        return original(reducer, *args)
    getattr(_graphs[reducer], method)(original, reducer, *args)


def _tell_those_that_wait() -> None:
    while _graphs:
        reducer, graph = _graphs.popitem()
        if graph.learning and not graph.told:
            reducer._set_static_graph()


@Cure
def learn_from_a_synced_backward(patches: Patches) -> None:
    if not hasattr(DistributedDataParallel, "_set_static_graph"):
        raise RuntimeError(f"torch {torch.__version__} has no static_graph. Run without this fix.")
    patches.callback(_tell_those_that_wait)
    after_each_new_reducer(patches, lambda ddp: _graphs.update({ddp.reducer: _Graph(ddp)}))
    for method in ("_set_static_graph", "prepare_for_forward", "prepare_for_backward", "_delay_all_reduce"):
        patches.around(dist.Reducer, method, functools.partial(_stand_in, method))
    patches.around(DistributedDataParallel, "_match_all_reduce_for_bwd_pass", _refuse_an_early_join)
    _static_backwards.install(patches)
    for ddp in existing_wrappers():
        _graphs[ddp.reducer] = graph = _Graph(ddp)
        if not ddp.static_graph:
            continue
        if ddp.num_iterations if BEFORE_2_1 else ddp._static_graph_delay_allreduce_enqueued or ddp._has_rebuilt_buckets:
            graph.update_wrapper()
        elif BEFORE_2_1:
            ddp.reducer._set_static_graph()
        else:  # this reducer would count the unsynced hooks, and cannot leave static_graph
            renew_reducer(ddp, learn_from_a_synced_backward)


apply, undo = apply_and_undo("static-graph-accumulation", learn_from_a_synced_backward)
