"""The one place through which every backward passes. backward() itself may have been imported by name."""

from __future__ import annotations

import functools
import types
from typing import Any, Callable

import torch
from torch.autograd import Variable

from .patching import Patches


def around_the_engine(patches: Patches, patch: Callable[..., Any]) -> None:
    """``patch`` gets each backward() with ``accumulate_grad=True``, and each grad() with it false."""
    if hasattr(torch.autograd, "_engine_run_backward"):  # from torch 2.3
        return patches.around(torch.autograd, "_engine_run_backward", patch)
    engine = Variable._execution_engine  # it takes no attributes, so a stand-in takes its place for good
    if not isinstance(engine, types.SimpleNamespace):
        names = "run_backward", "queue_callback", "is_checkpoint_valid"
        stand_in: Any = types.SimpleNamespace(**{name: getattr(engine, name) for name in names})
        engine = Variable._execution_engine = stand_in
    patches.around(engine, "run_backward", patch)


class Backwards:
    """Routes each backward() through ``patch(run, losses, inputs)``, unless autograd itself has started it.

    ``run()`` runs that backward, and ``run(root)`` one from a scalar of the patch's own.
    """

    def __init__(self, patch: Callable[[Callable[..., None], Any, Any], None]) -> None:
        self.patch = patch
        self.open: list[bool] = []  # the calls of autograd that are running: True for backward(), False for grad()
        self.nested = 0  # how many backwards have run inside another, as a reentrant checkpoint's does

    def install(self, patches: Patches) -> None:
        around_the_engine(patches, self.enter)

    def enter(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(self.run, original, args, kwargs)
        if kwargs.get("accumulate_grad"):
            if not self.open:
                return self.patch(run, args[0], args[4])
            self.nested += 1
        return run()

    def run(self, original: Callable[..., Any], args: Any, kwargs: Any, root: Any = None) -> Any:
        self.open.append(bool(kwargs.get("accumulate_grad")))
        try:
            return original(*args if root is None else ((root,), (root.detach(),), False, False, ()), **kwargs)
        finally:
            self.open.pop()


def accumulator_of(parameter: Any) -> Any:
    """The node that adds to ``.grad``. Its hooks, unlike the tensor's, do not run for autograd.grad()."""
    with torch.enable_grad():
        return parameter.expand_as(parameter).grad_fn.next_functions[0][0]
