"""Passing find_unused_parameters=True to wrappers: to new ones, to copies, and to those that exist."""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any, Callable, Mapping

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _DDPSink

from .backward_sync import sync_what_is_reached
from .patching import Cure, Patches
from .wrappers import (
    BEFORE_2_1,
    after_each_new_reducer,
    existing_wrappers,
    has_a_gradient,
    has_frozen_parameters,
    renew_reducer,
)

_turned_on: weakref.WeakSet[Any] = weakref.WeakSet()  # reducers that search because of a workaround


def _changes(given: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "find_unused_parameters": True,
        "static_graph": False,
        "skip_all_reduce_unused_params": False,  # it has no effect without the search, and with it needs equal ranks
        "_ddp_repro_given": (bool(given.get("find_unused_parameters")), bool(given.get("static_graph"))),
    }


def search_where(wanted: Callable[[Mapping[str, Any]], Any], cure: Cure) -> None:
    """``wanted`` is given a wrapper's arguments or attributes. After the undo, a wrapper keeps the setting."""

    def build(original: Callable[..., None], ddp: Any, /, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(ddp, *args, **kwargs)
        changes = _changes(call.arguments) if wanted(call.arguments) else {}
        call.arguments.update({name: value for name, value in changes.items() if name in call.signature.parameters})
        vars(ddp).update(changes)  # for the record of what was given
        original(*call.args, **call.kwargs)

    def unpickle(original: Callable[..., None], ddp: Any, state: dict[str, Any]) -> None:
        original(ddp, {**state, **_changes(state)} if wanted(state) else state)

    cure.patches.around(DistributedDataParallel, "__init__", build)
    cure.patches.around(DistributedDataParallel, "__setstate__", unpickle)
    outdated = [ddp for ddp in existing_wrappers() if wanted(vars(ddp))]
    for ddp in outdated:
        refuse_to_lose_gradients(ddp, cure)
    for ddp in outdated:
        renew_reducer(ddp, cure)


def refuse_to_lose_gradients(ddp: Any, cure: Cure) -> None:
    """A new reducer knows only the parameters that are trainable now, and nothing of earlier backwards."""
    if has_frozen_parameters(ddp):
        problem = "has had parameters frozen since it was wrapped"
    elif not ddp.require_forward_param_sync and any(map(has_a_gradient, ddp.parameters())):
        problem = "may hold gradients that are not synced yet"
    else:
        return
    raise cure.refusal(f"a DDP model {problem}. Apply this before the model is wrapped.")


def _register_in_order(original: Callable[..., None], ddp: Any, state: Any, hook: Any) -> None:
    """Off NCCL, a hook's callbacks run on other threads, so their collectives would race the search's all-reduce."""
    pending = []

    @functools.wraps(hook)
    def in_order(state: Any, bucket: Any) -> Any:
        future = hook(state, bucket)
        pending.append(future)
        # PowerSGD's buckets would also overtake each other. Another hook may need all buckets to finish the first.
        while pending and (bucket.is_last() or hasattr(state, "start_powerSGD_iter")):
            pending.pop().wait()
        return future

    on_threads = ddp.device_type == "cpu" or dist.get_backend(ddp.process_group) == "gloo"
    original(ddp, state, in_order if on_threads and ddp.find_unused_parameters and callable(hook) else hook)
    if getattr(ddp, "_comm_hooks", None):
        ddp._comm_hooks[-1] = hook, state  # a local function would keep the wrapper from being pickled


def _pass_outputs_through(cls: Any, owner: Any, *rest: Any) -> Any:
    """For its own search, DDP joins all outputs in one node, which cuts them off from each other's hooks and losses."""
    reducer, outputs = (owner, rest[1:]) if BEFORE_2_1 else (owner().reducer, rest)
    return outputs if reducer in _turned_on else super(_DDPSink, cls).apply(owner, *rest)


@Cure
def spare_side_effects_of_the_search(patches: Patches) -> None:
    def note(ddp: Any) -> None:
        if hasattr(ddp, "_ddp_repro_given"):
            _turned_on.add(ddp.reducer)

    after_each_new_reducer(patches, note)
    patches.replace(_DDPSink, "apply", classmethod(_pass_outputs_through))
    patches.around(DistributedDataParallel, "register_comm_hook", _register_in_order)


# What the setting needs beside it.
SAFE_SEARCH = sync_what_is_reached, spare_side_effects_of_the_search
