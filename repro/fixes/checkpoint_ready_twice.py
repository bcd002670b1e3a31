"""Workaround for checkpoint-ready-twice: use_reentrant=False.

A reentrant checkpoint runs a backward of its own, so DDP's hooks fire twice for a block that is
checkpointed twice, and find_unused_parameters takes the block for unused. Without reentrance there is
one backward, and the block is still recomputed. Gradients are those of the block without a checkpoint,
also where reentrance drops some: behind a frozen input, or an output in a list.

Assumes, and raises before the update otherwise: the block saves the same tensors each time that it runs;
nothing changes them, or its inputs, in place; it calls no backward(). A subclass of CheckpointFunction with
a forward or backward of its own stays reentrant.

Upstream: https://github.com/ecmwf/WeatherGenerator/issues/1964
Versions: torch 1.11 and later.
Cost: the forward pass keeps its autograd graph, and a block's activations until that block returns.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import threading
import types
from typing import Any, Callable

import torch
from torch.autograd import Variable
from torch.utils.checkpoint import CheckpointFunction, checkpoint

SETTING = "use_reentrant=False"
_originals: dict[tuple[Any, str], Any] = {}
_thread = threading.local()
_IN_PLACE = "was modified by an inplace operation. Use the out-of-place form, or clone it first."
_UNREPEATABLE = "saved other tensors when it was recomputed. Make it repeat itself, or do not checkpoint it."


def _refusal(problem: str) -> RuntimeError:
    return RuntimeError(f"checkpoint-ready-twice: {problem}")


@dataclasses.dataclass
class _Saved:
    packed: Any
    form: Any
    overwritten: bool = False


class _Block:
    """A checkpointed function, with the checks that torch makes only under reentrance."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function, self.recomputes = function, False
        self.versions = _versions(args)

    def __call__(self, *args: Any) -> Any:
        if self.recomputes:
            # From torch 2.1 autograd saves the inputs, and checks them itself.
            if not hasattr(torch.utils.checkpoint, "CheckpointError") and _versions(args) != self.versions:
                raise _refusal(f"the input of a checkpointed block {_IN_PLACE}")
            return self.function(*args)
        self.recomputes = True
        _thread.blocks = getattr(_thread, "blocks", 0) + 1
        try:
            return self.first_run(args, vars(_thread).pop("hooks"))
        finally:
            _thread.blocks -= 1

    def first_run(self, args: tuple[Any, ...], checkpoints_hooks: Any) -> Any:
        watched = []

        def pack(tensor: Any) -> _Saved:
            saved = _Saved(checkpoints_hooks.pack_hook(tensor), _form(tensor))
            watched.append((saved, tensor.detach(), tensor._version))
            return saved

        def unpack(saved: _Saved) -> Any:
            if saved.overwritten:
                raise _refusal(f"a tensor that a checkpointed block needs for its gradient {_IN_PLACE}")
            try:
                tensor = checkpoints_hooks.unpack_hook(saved.packed)
            except RuntimeError as error:
                if type(error).__name__ == "CheckpointError":
                    raise _refusal(f"a checkpointed block {_UNREPEATABLE}") from error
                if str(error).startswith("one of the variables needed"):
                    raise _refusal(f"the input of a checkpointed block {_IN_PLACE}") from error
                if "never exposed" in str(error):
                    raise _refusal("before torch 2.1, a checkpointed block cannot take a gradient. Upgrade.") from error
                raise
            if _form(tensor) != saved.form:
                raise _refusal(f"a checkpointed block {_UNREPEATABLE}")
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            del _thread.hooks
            output = self.function(*args)
        while watched:
            saved, tensor, version = watched.pop()
            saved.overwritten = tensor._version != version
        return output


def _form(tensor: Any) -> Any:
    return None if getattr(tensor, "is_nested", False) else (tensor.shape, tensor.dtype)


def _versions(args: tuple[Any, ...]) -> list[int]:
    return [arg._version for arg in args if torch.is_tensor(arg) and not arg.is_inference()]


def _apply(cls: Any, *args: Any) -> Any:
    if cls.forward is not CheckpointFunction.forward or cls.backward is not CheckpointFunction.backward:
        return super(CheckpointFunction, cls).apply(*args)
    function, preserve_rng_state, inputs = args[0], args[1], args[2:]
    if not torch.is_grad_enabled():
        return function(*inputs)
    return checkpoint(_Block(function, inputs), *inputs, use_reentrant=False, preserve_rng_state=preserve_rng_state)


def _backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if getattr(_thread, "blocks", 0) and kwargs.get("accumulate_grad"):
        raise _refusal("a checkpointed block calls backward(), which recomputing would repeat. Move it outside.")
    try:
        return original(*args, **kwargs)
    except RuntimeError as error:
        if str(error).startswith("Expected to mark a variable ready only once"):
            raise _refusal(
                "a parameter was still marked ready twice. If the model has a checkpoint function of its own, "
                "replace it with torch's checkpoint(). If not, compute the whole loss inside one DDP forward."
            ) from error
        raise


def _patch_engine() -> None:
    """Not backward() itself, which a script may have imported by name."""
    if hasattr(torch.autograd, "_engine_run_backward"):  # from torch 2.3
        run = _originals[torch.autograd, "_engine_run_backward"] = torch.autograd._engine_run_backward
        torch.autograd._engine_run_backward = functools.partial(_backward, run)
        return
    engine = _originals[Variable, "_execution_engine"] = Variable._execution_engine
    kept = {"queue_callback": engine.queue_callback, "is_checkpoint_valid": engine.is_checkpoint_valid}
    stand_in: Any = types.SimpleNamespace(run_backward=functools.partial(_backward, engine.run_backward), **kept)
    Variable._execution_engine = stand_in


def apply() -> None:
    if _originals:
        return
    if "use_reentrant" not in inspect.signature(checkpoint).parameters:
        raise RuntimeError(f"torch {torch.__version__} has only reentrant checkpointing. Upgrade to 1.11 or later.")
    hooks_class = torch.autograd.graph.saved_tensors_hooks
    enter = _originals[hooks_class, "__enter__"] = hooks_class.__enter__

    def remember_hooks(hooks: Any) -> None:
        _thread.hooks = hooks  # only the innermost hooks run, so a block must pass on to its checkpoint's
        enter(hooks)

    hooks_class.__enter__ = remember_hooks
    _patch_engine()
    # Not checkpoint() itself: scripts and libraries have already imported that by name.
    CheckpointFunction.apply = classmethod(_apply)


def undo() -> None:
    if _originals:
        del CheckpointFunction.apply  # the real one is inherited from autograd.Function
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)
