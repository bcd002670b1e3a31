"""Makes the user's launch command run the script as one process, whichever launcher it uses."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Callable

import torch
import torch.distributed as dist

from ...record.recorder import Patches
from . import variables
from .compiling import run_eagerly
from .imports import after_import

_LAUNCHERS = {
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}


def _on_one_device(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **{**kwargs, "devices": 1, "num_nodes": 1})


def _spawn_one(original: Callable[..., Any], fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **more: Any) -> Any:
    """Scripts pass the number of processes on to each, as their world size."""
    told = tuple(1 if type(argument) is int and argument == nprocs else argument for argument in args)
    return original(fn, told, 1, *rest, **more)


def _join_alone(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = {**dict(zip(("backend", "init_method", "timeout", "world_size", "rank"), args)), **kwargs}
    if given.get("world_size", -1) > 1 or int(os.environ.get("RANK", 0)):
        os._exit(0)  # the script insists on its ranks. The steps that are missing tell the controller so.
    variables.make_a_world_of_one()
    return original(*args, **kwargs)


def install(patches: Patches) -> None:
    def patch_launcher(module: str, launcher: str) -> None:
        patches.around(getattr(sys.modules[module], launcher), "__init__", _on_one_device)

    patches.around(torch.multiprocessing, "spawn", _spawn_one)
    for home in (dist, dist.distributed_c10d):
        patches.around(home, "init_process_group", _join_alone)
    if hasattr(torch, "compile"):
        patches.around(torch, "compile", run_eagerly)
    for module, launcher in _LAUNCHERS.items():
        after_import(module, functools.partial(patch_launcher, module, launcher))
