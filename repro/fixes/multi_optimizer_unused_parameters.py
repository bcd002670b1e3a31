"""Workaround for multi-optimizer-unused-parameters: find_unused_parameters=True.

One reducer covers all the networks of a model, and each backward reaches only some, so DDP must search
for unused parameters. A backward that happens to reach them all then warns that the search is needless,
and following that advice brings the crash back. So that warning is dropped.

DDP searches from the last forward's output, once. So that the setting breaks no job, each backward is searched
again from its loss: that covers several forwards or backwards, outputs of any type and reentrant checkpoints.
Assumes, and raises before the update otherwise: no parameter is in two reentrant checkpoints; a sparse one is
always used; a forward has one backward under Join or a comm hook; the reducer is not the Python one.
Off NCCL, a comm hook is waited for, so its future must not depend on a later bucket.

Upstream: https://github.com/Lightning-AI/pytorch-lightning/issues/19238
Versions: torch 1.11 and later.
Cost: two walks of the autograd graph, one of them in Python, and one small all-reduce in each synced backward.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

import functools
import gc
import inspect
import re
import types
import warnings
import weakref
from typing import Any, Callable, Mapping

import torch
import torch.distributed as dist
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel

SETTING = "find_unused_parameters=True"
_BUG = "multi-optimizer-unused-parameters"
_NEEDLESS = "find_unused_parameters=True was specified in DDP constructor, but did not find any"


def _settings(given: Mapping[str, Any]) -> dict[str, bool]:
    """What to change in a wrapper's arguments or attributes. static_graph does a search of its own."""
    return {} if given.get("static_graph") or given.get("find_unused_parameters") else _SEARCH


# From here to the end of undo(), the three workarounds that search are alike, so that each file stands alone.

# skip_all_reduce_unused_params has no effect without the search, and with it needs ranks that agree.
_SEARCH = {"find_unused_parameters": True, "skip_all_reduce_unused_params": False}
_REENTRANT = re.compile("checkpoint|recompute|reversible", re.IGNORECASE)  # nodes with a backward inside
_ADVICE = {
    "ready only once": "Pass use_reentrant=False to checkpoint(), as the workaround for checkpoint-ready-twice does.",
    "sparse gradient to be defined": "Use each sparse embedding in every backward, or build it with sparse=False.",
    "finished reduction": "A parameter in the graph got no gradient. Call backward() on all of the loss at once.",
}
_originals: dict[tuple[Any, str], Any] = {}
_wrappers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by reducer
_waiting: weakref.WeakSet[Any] = weakref.WeakSet()  # reducers between a synced forward and its backward
_accumulating: weakref.WeakSet[Any] = weakref.WeakSet()  # those with an unsynced backward since the last sync
_open_backwards = 0


def _searches(ddp: Any) -> bool:
    return bool(ddp is not None and ddp.find_unused_parameters and not ddp.static_graph)


def _register(ddp: Any) -> None:
    if _searches(ddp) and getattr(ddp, "_use_python_reducer", False):
        raise RuntimeError(f"{_BUG}: DDP's Python reducer cannot search. Leave torch._dynamo's optimize_ddp as it is.")
    if "reducer" in vars(ddp):
        _wrappers[ddp.reducer] = weakref.ref(ddp)


def _init(original: Callable[..., None], ddp: Any, /, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(ddp, *args, **kwargs)
    for name, value in _settings(call.arguments).items():
        if name in call.signature.parameters:
            call.arguments[name] = value
    original(*call.args, **call.kwargs)
    _register(ddp)


def _setstate(original: Callable[..., None], ddp: Any, state: dict[str, Any]) -> None:
    original(ddp, {**state, **_settings(state)})
    _register(ddp)


def _register_comm_hook(original: Callable[..., None], ddp: Any, state: Any, hook: Any) -> None:
    # PowerSGD starts collectives from callbacks. Off NCCL those run on other threads, and race the search's own.
    @functools.wraps(hook)
    def in_order(state: Any, bucket: Any) -> Any:
        future = hook(state, bucket)
        if not bucket.buffer().is_cuda or dist.get_backend(group) == "gloo":
            future.wait()
        return future

    group = ddp.process_group
    original(ddp, state, in_order if _searches(ddp) and callable(hook) else hook)
    if getattr(ddp, "_comm_hooks", None):
        ddp._comm_hooks[-1] = hook, state  # a local function would keep the wrapper from being pickled


def _prepare_for_backward(original: Callable[..., None], reducer: Any, outputs: Any) -> None:
    if reducer in _wrappers and _searches(_wrappers[reducer]()) and not _open_backwards:
        _waiting.add(reducer)
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.metadata.setdefault(_BUG, weakref.WeakSet()).add(reducer)
    original(reducer, outputs)


def _imitate_search(original: Callable[..., None], ddp: Any) -> None:
    # A rank that has joined would repeat what it last used, and unused parameters would get a gradient of zero.
    ddp.reducer._get_local_used_map().zero_()
    original(ddp)


def _walk(losses: Any) -> tuple[set[int], set[Any], bool]:
    """The ids of the graph's leaves, the reducers whose synced forwards are in it, and whether it may hide more."""
    leaves, reducers, hides = set(), set(), False
    nodes = [loss.grad_fn if torch.is_tensor(loss) else loss.node for loss in losses]
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        if node is None:
            continue
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            hides = hides or bool(_REENTRANT.search(type(node).__name__))
        elif hasattr(node, "variable"):
            leaves.add(id(node.variable))
        reducers.update(node.metadata.get(_BUG, ()))
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return leaves, reducers, hides


class _NoGradient(torch.autograd.Function):
    """Runs the reducer's hooks for parameters, and leaves their gradients as they are."""

    @staticmethod
    def forward(context: Any, *parameters: Any) -> Any:
        context.count = len(parameters)
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return (None,) * context.count


def _search(losses: Any, inputs: Any) -> tuple[list[Any], list[Any]]:
    """Tell each reducer what this backward reaches. Returns those reducers, and the parameters that may be hidden."""
    leaves, passed, hides = _walk(losses)
    if inputs:
        leaves &= {id(each if torch.is_tensor(each) else getattr(each.node, "variable", None)) for each in inputs}
    reducers, hidden = [], []
    for reducer, reference in list(_wrappers.items()):
        ddp = reference()
        again = reducer not in _waiting
        if not _searches(ddp):
            continue
        reached = [parameter for parameter in ddp.module.parameters() if id(parameter) in leaves]
        if not reached and not (hides and reducer in passed):
            continue
        if again and not (reducer in passed and ddp.require_backward_grad_sync):
            _accumulating.add(reducer)
            continue
        # Up to torch 2.0.1, the reducer takes a parameter that got its gradient under no_sync for unused.
        forgets = reducer in _accumulating and not hasattr(ddp, "_pre_forward")
        for parameter in ddp.module.parameters():
            may_count = (hides and not inputs) or (forgets and parameter.grad is not None)
            if may_count and parameter.requires_grad and id(parameter) not in leaves:
                hidden.append(parameter)
                reached.append(parameter)
        if not reached:
            continue
        if again and (ddp._join_config.enable or ddp._get_ddp_logging_data().get("comm_hook")):
            raise RuntimeError(
                f"{_BUG}: under Join or a comm hook, a second backward of one forward cannot be synced. "
                "Add the losses up, or run a forward for each."
            )
        # The losses also lead to parameters that were frozen after the forward, whose hooks still run.
        roots = [loss for loss in losses if torch.is_tensor(loss) and not inputs]
        with torch.enable_grad():
            reducer.prepare_for_backward([*roots, _NoGradient.apply(*reached)])
        _waiting.discard(reducer)
        _accumulating.discard(reducer)
        reducers.append(reducer)
    return reducers, hidden


def _backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _open_backwards
    searching = any(_searches(reference()) for reference in _wrappers.values())
    if _open_backwards or not searching or not kwargs.get("accumulate_grad"):  # grad() leaves DDP alone
        return original(*args, **kwargs)
    losses, _, _, _, inputs = args
    hooks = []
    _open_backwards += 1
    try:
        reducers, hidden = _search(losses, inputs)
        unused = {id(parameter): parameter for parameter in hidden}
        for key, parameter in unused.items():
            hooks.append(parameter.register_hook(functools.partial(_strike_off, unused, key)))
        original(*args, **kwargs)
        while hooks:
            hooks.pop().remove()
        if unused:
            with torch.enable_grad():
                root = _NoGradient.apply(*unused.values())
            original((root,), (root.detach(),), False, False, (), **kwargs)
        for reducer in reducers:
            reducer._rebuild_buckets()  # a searching reducer rebuilds nothing, but raises if a bucket is unsent
    except RuntimeError as error:
        for symptom, advice in _ADVICE.items():
            if symptom in str(error) and _BUG + ":" not in str(error):
                raise RuntimeError(f"{_BUG}: DDP cannot sync this backward. {advice}") from error
        raise
    finally:
        _open_backwards -= 1
        for hook in hooks:
            hook.remove()


def _strike_off(unused: dict[int, Any], key: int, gradient: Any) -> None:
    unused.pop(key, None)


def _refuse_to_rebuild(ddp: Any) -> None:
    """Unpickling is DDP's own way to build another reducer. It forgets all that the old one knew."""
    facts = ddp._get_ddp_logging_data()
    named = ddp.module.named_parameters()
    trainable = [p for name, p in named if p.requires_grad and name not in ddp.parameters_to_ignore]
    if ddp.process_group is not dist.group.WORLD or facts.get("comm_hook"):
        problem = "with its own process group or comm hook exists"
    elif getattr(ddp, "_use_python_reducer", False):
        problem = "has DDP's Python reducer, which cannot search"
    elif len(trainable) < facts["num_parameter_tensors"]:
        problem = "has had parameters frozen since it was wrapped"
    elif not ddp.require_forward_param_sync and any(p.grad is not None and p.grad.norm() != 0 for p in trainable):
        problem = "may hold gradients that are not synced yet"
    else:
        return
    raise RuntimeError(f"{_BUG}: a DDP model {problem}. Apply the workaround before the model is wrapped.")


def _patch(owner: Any, name: str, patch: Callable[..., None]) -> None:
    _originals.setdefault((owner, name), vars(owner)[name])
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: patch(original, *args, **kwargs)))


def _patch_engine() -> None:
    """Not backward() itself, which a script may have imported by name."""
    if hasattr(torch.autograd, "_engine_run_backward"):  # from torch 2.3
        return _patch(torch.autograd, "_engine_run_backward", _backward)
    engine = _originals[Variable, "_execution_engine"] = Variable._execution_engine
    kept = {"queue_callback": engine.queue_callback, "is_checkpoint_valid": engine.is_checkpoint_valid}
    stand_in: Any = types.SimpleNamespace(run_backward=functools.partial(_backward, engine.run_backward), **kept)
    Variable._execution_engine = stand_in


def _install() -> None:
    gc.collect()
    existing = []
    for found in gc.get_objects() if dist.is_initialized() else ():
        if issubclass(type(found), DistributedDataParallel) and "reducer" in vars(found):
            existing.append(found)
    outdated = [ddp for ddp in existing if _settings(vars(ddp))]
    for ddp in outdated:
        _refuse_to_rebuild(ddp)
    for ddp in existing:
        _register(ddp)
    _patch(DistributedDataParallel, "__init__", _init)
    _patch(DistributedDataParallel, "__setstate__", _setstate)
    _patch(DistributedDataParallel, "register_comm_hook", _register_comm_hook)
    _patch(DistributedDataParallel, "_match_unused_params_allreduce", _imitate_search)
    _patch(dist.Reducer, "prepare_for_backward", _prepare_for_backward)
    _patch_engine()
    for ddp in outdated:
        ddp.__setstate__(ddp.__getstate__())


def undo() -> None:
    """Wrappers that exist keep the setting, as if the script had passed it."""
    _wrappers.clear()
    _waiting.clear()
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)


def _prepare_quietly(original: Callable[..., None], reducer: Any, outputs: Any) -> None:
    # The reducer prints its warning from C++. Inside a tensor method, torch hands it to Python's filters instead.
    def prepare(element: float) -> float:
        original(reducer, outputs)
        return element

    if not any(message and message.pattern == _NEEDLESS for _, message, *_ in warnings.filters):
        warnings.filterwarnings("ignore", _NEEDLESS)
    torch.zeros(1, device="cpu").apply_(prepare)


def apply() -> None:
    if not _originals:
        _install()
        _patch(dist.Reducer, "prepare_for_backward", _prepare_quietly)
