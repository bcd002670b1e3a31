"""The one place through which every backward passes."""

from __future__ import annotations

import types
from typing import Any, Callable

import torch
from torch.autograd import Variable

from .patching import Patches


def around_the_engine(patches: Patches, patch: Callable[..., Any]) -> None:
    """``patch`` gets each backward() with ``accumulate_grad=True``, and each grad() with it false.

    backward() itself cannot be patched, as a script may have imported it by name.
    """
    if hasattr(torch.autograd, "_engine_run_backward"):  # from torch 2.3
        return patches.around(torch.autograd, "_engine_run_backward", patch)
    if not isinstance(Variable._execution_engine, types.SimpleNamespace):
        # The real engine takes no attributes. The stand-in stays after the undo, and then only passes calls on.
        engine = Variable._execution_engine
        methods = {name: getattr(engine, name) for name in ("run_backward", "queue_callback", "is_checkpoint_valid")}
        stand_in: Any = types.SimpleNamespace(**methods)
        Variable._execution_engine = stand_in
    patches.around(Variable._execution_engine, "run_backward", patch)


def accumulator_of(parameter: Any) -> Any:
    """The node that adds to ``.grad``. Its hooks, unlike the tensor's, do not run for autograd.grad()."""
    with torch.enable_grad():
        return parameter.expand_as(parameter).grad_fn.next_functions[0][0]
