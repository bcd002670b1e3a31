"""Finding DDP wrappers, and taking on those that are older than a fix."""

from __future__ import annotations

import contextlib
import gc
from typing import Any, Callable, Iterable, Iterator

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .engine import accumulator_of
from .patching import Cure, Patches

BEFORE_2_1 = not hasattr(DistributedDataParallel, "_pre_forward")  # that release reworked the forward and the reducer


def has_reducer(ddp: Any) -> bool:
    """Whether the usual reducer syncs it. torch._dynamo's optimize_ddp can choose one in Python instead."""
    return "reducer" in vars(ddp) and not getattr(ddp, "_use_python_reducer", False)


def comm_hook_of(ddp: Any) -> str:
    """Its name, or the empty string."""
    return str(ddp._get_ddp_logging_data().get("comm_hook", ""))


def has_frozen_parameters(ddp: Any) -> bool:
    """Whether its reducer was built for more parameters than are trainable now."""
    return bool(len(ddp._build_params_for_reducer()[0]) < ddp._get_ddp_logging_data()["num_parameter_tensors"])


@contextlib.contextmanager
def trainable_as_it_was_wrapped(ddp: Any) -> Iterator[None]:
    """For the length of the block, thaw the parameters that were frozen since, as a GAN does in turn."""
    buckets = ddp.reducer._get_zeros_like_grad_buckets() if has_frozen_parameters(ddp) else []
    with contextlib.ExitStack() as stack:
        for bucket in buckets:
            for parameter in bucket.parameters():
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(True)
        yield


def has_a_gradient(parameter: Any) -> bool:
    """zero_grad() may leave zeros."""
    return parameter.grad is not None and bool(parameter.grad.norm() != 0)


def listen_for_gradients(parameters: list[Any], patches: Patches) -> list[int]:
    """Returns a list that gains a parameter's index whenever a backward reaches it."""
    reached: list[int] = []
    for index, parameter in enumerate(parameters):
        hook = accumulator_of(parameter).register_hook(lambda *_, index=index: reached.append(index))
        patches.callback(hook.remove)
    return reached


def marking_ready(reducer: Any, indices: Iterable[int], output: Any) -> Any:
    """A scalar whose backward looks to the reducer alone like that of ``output``, which leads to these parameters."""

    def mark(gradient: Any) -> None:  # within a backward, as the reducer finishes in a callback of autograd
        reducer.prepare_for_backward([output])
        for index in indices:
            reducer._autograd_hook(index)  # from torch 2.1

    root = torch.zeros((), device="cpu", requires_grad=True)
    root.register_hook(mark)
    return root


def after_each_new_reducer(patches: Patches, note: Callable[[Any], None]) -> None:
    """Call ``note(ddp)`` whenever a wrapper is built, copied or unpickled."""

    def build(original: Callable[..., None], ddp: Any, /, *args: Any, **kwargs: Any) -> None:
        original(ddp, *args, **kwargs)
        if has_reducer(ddp):
            note(ddp)

    patches.around(DistributedDataParallel, "_ddp_init_helper", build)


def existing_wrappers() -> list[Any]:
    if not dist.is_initialized():
        return []
    gc.collect()
    # isinstance() would ask each object for its class, which wakes lazy imports.
    return [each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel) and has_reducer(each)]


def renew_reducer(ddp: Any, cure: Cure) -> None:
    """A reducer keeps its settings and its comm hook for good. This builds another, from the wrapper's attributes."""
    hook_name = comm_hook_of(ddp)
    builtin = dist.BuiltinCommHookType.__members__.get(hook_name.partition("BuiltinCommHookType.")[2])
    hooks = getattr(ddp, "_comm_hooks", [])  # no record is kept before torch 2.3
    if getattr(ddp, "mixed_precision", None) or (hook_name and builtin is None and not hooks):
        raise cure.refusal("a DDP model has a comm hook that cannot be moved. Apply this before the model is wrapped.")
    group = ddp.process_group
    with Patches() as patches:  # unpickling is DDP's own way to build a reducer, but knows only the default group
        patches.replace(torch.nn.parallel.distributed, "_get_default_group", lambda: group)
        ddp.__setstate__(ddp.__getstate__())
    if builtin is not None:
        ddp._register_builtin_comm_hook(builtin)
    elif hooks:
        hook, state = hooks.pop()
        ddp.register_comm_hook(state, hook)
