"""Taking on DDP wrappers that are older than a fix."""

from __future__ import annotations

import gc
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .patching import Cure, Patches


def has_reducer(ddp: Any) -> bool:
    """Whether the usual reducer syncs it. torch._dynamo's optimize_ddp can choose one in Python instead."""
    return "reducer" in vars(ddp) and not getattr(ddp, "_use_python_reducer", False)


def existing_wrappers() -> list[Any]:
    if not dist.is_initialized():
        return []
    gc.collect()
    # isinstance() would ask each object for its class, which wakes lazy imports.
    return [each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel) and has_reducer(each)]


def renew_reducer(ddp: Any, cure: Cure) -> None:
    """A reducer keeps its settings and its comm hook for good. This builds another, from the wrapper's attributes."""
    facts = ddp._get_ddp_logging_data()
    hook_name = facts.get("comm_hook", "")
    builtin = dist.BuiltinCommHookType.__members__.get(hook_name.partition("BuiltinCommHookType.")[2])
    hooks = getattr(ddp, "_comm_hooks", [])  # no record is kept before torch 2.3
    named = ddp.module.named_parameters()
    trainable = [p for name, p in named if p.requires_grad and name not in ddp.parameters_to_ignore]
    if getattr(ddp, "mixed_precision", None) or (hook_name and builtin is None and not hooks):
        problem = "has a comm hook that cannot be moved"
    elif len(trainable) < facts["num_parameter_tensors"]:
        problem = "has had parameters frozen since it was wrapped"
    elif not ddp.require_forward_param_sync and any(p.grad is not None and p.grad.norm() != 0 for p in trainable):
        problem = "may hold gradients that are not synced yet"
    else:
        problem = ""
    if problem:
        raise cure.refusal(f"a DDP model {problem}. Apply this before the model is wrapped.")
    group = ddp.process_group
    with Patches() as patches:  # unpickling is DDP's own way to build a reducer, but knows only the default group
        patches.replace(torch.nn.parallel.distributed, "_get_default_group", lambda: group)
        ddp.__setstate__(ddp.__getstate__())
    if builtin is not None:
        ddp._register_builtin_comm_hook(builtin)
    elif hooks:
        hook, state = hooks.pop()
        ddp.register_comm_hook(state, hook)
