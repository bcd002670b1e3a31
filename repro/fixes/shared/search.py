"""Passing find_unused_parameters=True to wrappers: to new ones, to copies, and to those that exist."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, Mapping

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .backward_sync import sync_what_is_reached
from .patching import Cure, Patches
from .wrappers import existing_wrappers, has_a_gradient, renew_reducer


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
        original(*call.args, **call.kwargs)
        vars(ddp).update(changes)

    def unpickle(original: Callable[..., None], ddp: Any, state: dict[str, Any]) -> None:
        original(ddp, {**state, **_changes(state)} if wanted(state) else state)

    cure.patches.around(DistributedDataParallel, "__init__", build)
    cure.patches.around(DistributedDataParallel, "__setstate__", unpickle)
    outdated = [ddp for ddp in existing_wrappers() if wanted(vars(ddp))]
    for ddp in outdated:
        _refuse_to_lose_gradients(ddp, cure)
    for ddp in outdated:
        renew_reducer(ddp, cure)


def _refuse_to_lose_gradients(ddp: Any, cure: Cure) -> None:
    """A new reducer knows only the parameters that are trainable now, and nothing of earlier backwards."""
    trainable = ddp._build_params_for_reducer()[0]
    if len(trainable) < ddp._get_ddp_logging_data()["num_parameter_tensors"]:
        problem = "has had parameters frozen since it was wrapped"
    elif not ddp.require_forward_param_sync and any(map(has_a_gradient, trainable)):
        problem = "may hold gradients that are not synced yet"
    else:
        return
    raise cure.refusal(f"a DDP model {problem}. Apply this before the model is wrapped.")


def _register_in_order(original: Callable[..., None], ddp: Any, state: Any, hook: Any) -> None:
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


@Cure
def finish_comm_hooks_first(patches: Patches) -> None:
    """Off NCCL, a hook's callbacks run on other threads, so their collectives would race the search's all-reduce."""
    patches.around(DistributedDataParallel, "register_comm_hook", _register_in_order)


# What the setting needs beside it.
SAFE_SEARCH = sync_what_is_reached, finish_comm_hooks_first
