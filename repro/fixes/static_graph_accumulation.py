"""Fix for static-graph-accumulation.

With static_graph=True, DDP learns the graph in its first backward and all-reduces at its end, even under
no_sync, where the reducer was never prepared, and crashes. Only putting that all-reduce off is wrong: the
reducer counts the unsynced hooks too, and ranks diverge from the second step. So the reducer is told of
static_graph at the first synced backward, and learns from that one alone. No gradient is reduced that
plain DDP would not reduce, so comm hooks and windows of unequal length work as they do there.

Assumes, and raises before the update otherwise: synced backwards all reach the same parameters, and unsynced
ones no others; a synced forward has one backward; under Join, every rank takes part in the first synced one.

Upstream: https://github.com/Lightning-AI/pytorch-lightning/issues/19354
Versions: torch 1.11 and later.
Cost: a Python hook for each parameter in each backward.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

import collections
import functools
import gc
import types
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors

# From torch 2.1, the first backward is the first iteration. Before, it lasts from one synced forward to the next.
_COUNTS_BACKWARDS = hasattr(DistributedDataParallel, "_pre_forward")
_GRAPH_CHANGED = (
    "static-graph-accumulation: Your training graph has changed in this iteration{}, which static_graph=True forbids. "
    "Replace it with find_unused_parameters=True, as the workaround for static-graph-changed does."
)
_originals: dict[tuple[Any, str], Any] = {}
_wrappers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # both by reducer
_graphs: weakref.WeakKeyDictionary[Any, _Graph] = weakref.WeakKeyDictionary()
_open_calls: list[bool] = []  # of the engine: True for a backward(), False for a grad()


class _Graph:
    """What the backwards of one static_graph wrapper have reached."""

    def __init__(self, ddp: Any) -> None:
        self.started = self.learnt = self.syncing = self.repeated = False
        self.expected: collections.Counter[str] = collections.Counter()
        self.synced: collections.Counter[str] = collections.Counter()
        self.unsynced: dict[str, Any] = {}
        self.hooks = []
        for name, parameter in ddp.module.named_parameters():
            if parameter.requires_grad and name not in ddp.parameters_to_ignore:
                with torch.enable_grad():
                    accumulator = parameter.expand_as(parameter).grad_fn.next_functions[0][0]
                self.hooks.append(accumulator.register_hook(functools.partial(self.count, name, parameter)))

    def count(self, name: str, parameter: Any, *gradients: Any) -> None:
        if self.syncing:
            self.synced[name] += 1
        else:
            self.unsynced[name] = parameter

    def pass_synced_output(self, *gradients: Any) -> None:
        self.repeated = not self.syncing

    def refuse_strays(self) -> None:
        """The reducer would take a parameter that only unsynced backwards reach for unused, and never sync it."""
        for name, parameter in self.unsynced.items():
            if name not in self.expected and parameter.grad is not None:
                raise RuntimeError(_GRAPH_CHANGED.format(f" ({name} is used only under no_sync)"))
        self.unsynced.clear()


def _stock(reducer: Any, method: str, *args: Any) -> None:
    _originals[dist.Reducer, method](reducer, *args)


def _ddp_init_helper(original: Callable[..., None], ddp: Any, /, *args: Any, **kwargs: Any) -> None:
    original(ddp, *args, **kwargs)
    if not getattr(ddp, "_use_python_reducer", False):
        _wrappers[ddp.reducer] = weakref.ref(ddp)


def _set_static_graph(original: Callable[..., None], reducer: Any) -> None:
    if reducer not in _wrappers:
        return original(reducer)
    ddp = _wrappers[reducer]()
    _graphs[reducer] = _Graph(ddp)
    _expect_first_iteration(ddp)  # the copy of a trained wrapper believes that it is past it


def _expect_first_iteration(ddp: Any) -> None:
    if _COUNTS_BACKWARDS:
        ddp._static_graph_delay_allreduce_enqueued = False
    else:
        ddp.num_iterations = 0


def _prepare_for_forward(original: Callable[..., None], reducer: Any) -> None:
    # This counts an iteration, and a reducer that has counted one cannot turn static.
    if reducer not in _graphs or _graphs[reducer].learnt:
        original(reducer)


def _prepare_for_backward(original: Callable[..., None], reducer: Any, outputs: Any) -> None:
    graph = _graphs.get(reducer)
    if graph is not None:
        if not graph.started:
            ddp = _wrappers[reducer]()
            _refuse_early_join(ddp, joined=False)
            _stock(reducer, "_set_static_graph")
            ddp.logger._set_static_graph()
            _stock(reducer, "prepare_for_forward")
        elif graph.expected:
            graph.refuse_strays()
        graph.started = graph.syncing = True
        graph.synced.clear()
    original(reducer, outputs)


def _watch_output(original: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    output = original(ddp, *args, **kwargs)
    if ddp.static_graph and ddp.require_backward_grad_sync and ddp.reducer in _graphs:
        for tensor in _find_tensors(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_hook(_graphs[ddp.reducer].pass_synced_output)
    return output


def _delay_all_reduce(original: Callable[..., None], reducer: Any) -> None:
    """DDP and Lightning each ask for this once, after the first backward() or grad(), synced or not."""
    graph = _graphs.get(reducer)
    if graph is None:
        original(reducer)
    elif graph.syncing and not graph.learnt and _open_calls != [False]:
        graph.expected = graph.synced.copy()
        graph.refuse_strays()
        original(reducer)
        graph.learnt, graph.syncing = True, False
        _leave_first_iteration(_wrappers[reducer]())
    elif not graph.learnt:
        _expect_first_iteration(_wrappers[reducer]())


def _leave_first_iteration(ddp: Any) -> None:
    if _COUNTS_BACKWARDS:
        ddp._static_graph_delay_allreduce_enqueued = True
    else:
        ddp.num_iterations = 2
        _stock(ddp.reducer, "prepare_for_forward")


def _backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    accumulates = bool(kwargs.get("accumulate_grad"))
    _open_calls.append(accumulates)
    try:
        result = original(*args, **kwargs)
    except RuntimeError as error:
        if str(error).startswith("Your training graph has changed"):
            raise RuntimeError(_GRAPH_CHANGED.format("")) from error
        raise
    finally:
        _open_calls.pop()
    if not _open_calls:  # a reentrant checkpoint's own backward ends nothing
        for reducer, graph in list(_graphs.items()):
            repeated, graph.repeated = graph.repeated, False
            if accumulates and repeated and graph.unsynced:
                raise RuntimeError(
                    "static-graph-accumulation: DDP syncs one backward after a forward, and this is a second. "
                    "Add the losses up, or run each forward directly before its backward."
                )
            if accumulates and graph.syncing and graph.synced:
                _end_synced_backward(reducer, graph)
    return result


def _end_synced_backward(reducer: Any, graph: _Graph) -> None:
    if not graph.learnt:
        # Lightning asks only once, and DDP never does if it finds no tensor in the output.
        reducer._delay_all_reduce()
        return
    graph.syncing = False
    graph.expected = graph.expected or graph.synced.copy()
    missed = graph.expected - graph.synced
    if missed:  # DDP itself would notice only after the update
        raise RuntimeError(_GRAPH_CHANGED.format(f" ({next(iter(missed))} got no gradient)"))


def _refuse_early_join(ddp: Any, joined: bool) -> None:
    """A rank that has joined cannot imitate the first iteration. All ranks learn of it, so that none waits."""
    if ddp._join_config.enable:
        count = torch.tensor([float(joined)], device=ddp.device)
        dist.all_reduce(count, group=ddp.process_group)
        if count.item():
            raise RuntimeError(
                "static-graph-accumulation: a rank ran out of inputs before the first synced backward, where "
                "static_graph=True learns the graph. Give every rank one whole step, or turn static_graph off."
            )


def _match_all_reduce_for_bwd_pass(original: Callable[..., None], ddp: Any) -> None:
    if ddp.reducer in _graphs and not _graphs[ddp.reducer].started:
        _refuse_early_join(ddp, joined=True)
    original(ddp)


def _adopt(ddp: Any) -> None:
    """Take on a wrapper that is older than the fix."""
    _wrappers[ddp.reducer] = weakref.ref(ddp)
    if not ddp.static_graph:
        return
    trained = ddp._static_graph_delay_allreduce_enqueued if _COUNTS_BACKWARDS else ddp.num_iterations
    if trained or ddp._has_rebuilt_buckets:
        graph = _graphs[ddp.reducer] = _Graph(ddp)
        graph.started = graph.learnt = True
        _leave_first_iteration(ddp)
        return
    if _COUNTS_BACKWARDS:
        _renew_reducer(ddp)
    ddp.reducer._set_static_graph()


def _renew_reducer(ddp: Any) -> None:
    """A reducer cannot leave static_graph, so the wrapper gets another, with the same comm hook."""
    hook_name = ddp._get_ddp_logging_data().get("comm_hook", "")
    builtin = dist.BuiltinCommHookType.__members__.get(hook_name.partition("BuiltinCommHookType.")[2])
    hooks = getattr(ddp, "_comm_hooks", [])  # early 2.x releases keep no record
    if ddp.mixed_precision is not None or (hook_name and builtin is None and not hooks):
        raise RuntimeError(
            "static-graph-accumulation: a DDP model exists whose comm hook cannot be moved. Apply the fix before it."
        )
    parameters, sparse = ddp._build_params_for_reducer()
    ddp._ddp_init_helper(parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), True)
    if builtin is not None:
        ddp._register_builtin_comm_hook(builtin)
    elif hooks:
        hook, state = hooks.pop()
        ddp.register_comm_hook(state, hook)


def _patch(owner: Any, patch: Callable[..., None], name: str) -> None:
    _originals[owner, name] = vars(owner)[name]
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: patch(original, *args, **kwargs)))


def _patch_engine() -> None:
    """Not backward() itself, which a script may have imported by name."""
    if hasattr(torch.autograd, "_engine_run_backward"):  # from torch 2.3
        return _patch(torch.autograd, _backward, "_engine_run_backward")
    engine = _originals[Variable, "_execution_engine"] = Variable._execution_engine
    kept = {"queue_callback": engine.queue_callback, "is_checkpoint_valid": engine.is_checkpoint_valid}
    stand_in: Any = types.SimpleNamespace(run_backward=functools.partial(_backward, engine.run_backward), **kept)
    Variable._execution_engine = stand_in


def apply() -> None:
    if _originals:
        return
    if not hasattr(DistributedDataParallel, "_set_static_graph"):
        raise RuntimeError(f"torch {torch.__version__} has no static_graph. Run without this fix.")
    _patch(DistributedDataParallel, _ddp_init_helper, "_ddp_init_helper")
    _patch(DistributedDataParallel, _match_all_reduce_for_bwd_pass, "_match_all_reduce_for_bwd_pass")
    _patch(dist.Reducer, _set_static_graph, "_set_static_graph")
    _patch(dist.Reducer, _prepare_for_forward, "prepare_for_forward")
    _patch(dist.Reducer, _prepare_for_backward, "prepare_for_backward")
    _patch(dist.Reducer, _delay_all_reduce, "_delay_all_reduce")
    _patch(DistributedDataParallel, _watch_output, "_post_forward" if _COUNTS_BACKWARDS else "forward")
    _patch_engine()
    gc.collect()
    try:
        for found in gc.get_objects() if dist.is_initialized() else ():
            wraps = issubclass(type(found), DistributedDataParallel) and "reducer" in vars(found)
            if wraps and not getattr(found, "_use_python_reducer", False):
                _adopt(found)
    except RuntimeError:
        undo()
        raise


def undo() -> None:
    for reducer, graph in list(_graphs.items()):
        for hook in graph.hooks:
            hook.remove()
        if not graph.started:
            _stock(reducer, "_set_static_graph")
    _graphs.clear()
    _wrappers.clear()
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)
