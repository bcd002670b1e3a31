"""Backwards that read weights for themselves: checkpoints of any kind, and custom autograd functions.

The forward is traced, which stashes each weight that it reads. If one has changed by the time of the backward, the
stashed values are swapped in for that long. What was replaced rather than overwritten, such as a buffer, a submodule or
a Python number, cannot be swapped back. So a recomputation must also give what its forward gave, or the job stops.
"""

from __future__ import annotations

import contextlib
import math
import threading
from typing import Any, Callable, Iterator

import torch
import torch.utils.checkpoint as checkpointing
from torch.autograd.function import BackwardCFunction

from .engine import around_the_engine
from .operator_trace import OperatorTrace, checksum, flattened, trace_inductor_graph
from .patching import Cure, Patches
from .stash import TORCH_RELEASE, Stash, copy_with_strides, is_compiling, same_values, was_saved_unfilled

_running = threading.local()
_REPLACED = (
    "a recomputed block does not give what its forward gave, so something that it reads was replaced in between. "
    "Change weights and buffers in place (from torch 2.0), pass anything else as an argument, or do not checkpoint it."
)


@contextlib.contextmanager
def _while_running(name: str, value: Any) -> Iterator[None]:
    before = getattr(_running, name, None)
    setattr(_running, name, value)
    try:
        yield
    finally:
        setattr(_running, name, before)


class _TracedBlock:
    """Code that runs in a forward, and whose backward either runs it again or reads what it has left."""

    def __init__(self, runs_again: bool = True, may_stop_early: bool = True) -> None:
        self.runs_again, self.may_stop_early = runs_again, may_stop_early
        self.forward, self.again = OperatorTrace(), OperatorTrace()
        self.weights: list[Stash] = []
        # What the block itself writes, such as BatchNorm's statistics. A change to that alone is no trigger.
        self.own_state: list[Stash] = []
        self.outputs: list[Any] = []

    @contextlib.contextmanager
    def first_run(self) -> Iterator[None]:
        with _while_running("block", self), self.forward:
            yield
        self.forward.names.clear()  # torch cannot swap a parameter that has a weak reference
        for stash in self.forward.stashes:
            if not stash.is_stale():
                self.weights.append(stash)
            elif self.runs_again and not stash.tensor.requires_grad:
                self.own_state.append(stash)
            else:
                self.weights.append(Stash(stash.tensor))

    @contextlib.contextmanager
    def as_in_the_forward(self) -> Iterator[None]:
        stale = [stash for stash in self.weights if stash.is_stale()]
        self.again = OperatorTrace(self.forward)
        with contextlib.ExitStack() as stack:
            for stash in stale + self.own_state if stale else []:
                if stash.copy is None:
                    raise recompute_on_stashed_weights.refusal(
                        "a sparse or subclassed weight has changed since the forward, and cannot be put back. "
                        "Keep it out of checkpoints and custom functions."
                    )
                stack.callback(setattr, stash.tensor, "data", stash.tensor.data)
                stash.tensor.data = copy_with_strides(stash.copy)  # the block may write to it, and run a third time
            if stale and TORCH_RELEASE >= (1, 6):
                torch.clear_autocast_cache()
                stack.callback(torch.clear_autocast_cache)
            with self.again:
                yield
            if not all(same_values(stash.tensor, stash.copy) for stash in stale):
                raise recompute_on_stashed_weights.refusal(
                    "the backward of a custom function wrote to a stashed weight, and that update would be lost. "
                    "Make it after the backward."
                )

    def check(self, recomputed: Any, wanted: Any) -> None:
        tolerance = self.forward.tolerance(self.again, recomputed, self.may_stop_early)
        found = checksum(recomputed) if wanted and tolerance < math.inf else None
        if found and math.dist(found, wanted) > tolerance * math.hypot(*wanted):
            raise recompute_on_stashed_weights.refusal(_REPLACED)


# A non-reentrant checkpoint is measured by the tensors that it saves.


def measured_hooks(pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> tuple[Any, Any]:
    block = getattr(_running, "block", None) or _TracedBlock()

    def measured_pack(tensor: Any) -> Any:
        if TORCH_RELEASE < (2, 0) and not tensor.requires_grad:  # no trace shows which are the block's own state
            block.forward.stashes.append(Stash(tensor))
        return pack(tensor.detach()), checksum(tensor), id(tensor)  # detach() keeps the values that are swapped in

    def measured_unpack(packed: Any) -> Any:
        theirs, wanted, identity = packed
        try:
            tensor = unpack(theirs)
        except getattr(checkpointing, "CheckpointError", ()) as error:  # from 2.1, torch compares counts and shapes
            error.args = recompute_on_stashed_weights.refusal(f"a recomputed block has changed. {error}").args
            raise
        if not was_saved_unfilled() and all(id(stash.tensor) != identity for stash in block.own_state):
            block.check(tensor, wanted)
        return tensor

    return measured_pack, measured_unpack


def _checkpoint_steps(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """From torch 2.1, checkpoint() runs the function itself, at this generator's one yield."""
    if not torch.is_grad_enabled() or is_compiling():
        return (yield from original(function, *args, **kwargs))
    block = _TracedBlock()
    with block.first_run():
        yield from original(block.as_in_the_forward()(function), *args, **kwargs)


def _checkpoint(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Before torch 2.1, the first call of the function is the forward."""
    block, first = _TracedBlock(), [function]

    def run(*inputs: Any, **named: Any) -> Any:
        return (first.pop() if first else block.as_in_the_forward()(function))(*inputs, **named)

    with block.first_run():
        return original(run, *args, **kwargs)


# A reentrant checkpoint, torch's or anyone's, is a custom function. It is measured by its outputs.


def _function_forward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    context = None if is_compiling() else vars(_running).pop("context", None)
    if context is None:
        return original(*args, **kwargs)
    holds_code = any(map(callable, flattened(args)))
    block = _TracedBlock(holds_code, may_stop_early=context._forward_cls is not checkpointing.CheckpointFunction)
    if holds_code and (2, 0) <= TORCH_RELEASE < (2, 13):
        torch.clear_autocast_cache()  # a cast that was cached without gradients would hide its weight from the trace
    with block.first_run():
        outputs = original(*args, **kwargs)
        for kept in filter(torch.is_tensor, flattened(list(vars(context).values()))):
            if isinstance(kept if kept._base is None else kept._base, torch.nn.Parameter):
                block.forward.stashes.append(Stash(kept))  # maybe for a native kernel, whose reads no trace sees
    block.outputs = list(map(checksum, outputs if isinstance(outputs, tuple) else [outputs]))
    context._ddp_repro_block = block
    return outputs


def _function_backward(original: Callable[..., Any], context: Any, /, *gradients: Any) -> Any:
    block = vars(context).get("_ddp_repro_block")
    if block is None:
        return original(context, *gradients)
    with contextlib.ExitStack() as swap, _while_running("backward", (block, flattened(gradients), swap)):
        swap.enter_context(block.as_in_the_forward())
        return original(context, *gradients)


def _inner_backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A function that backpropagates an output's gradient from some tensor takes that tensor to be the output."""
    if getattr(_running, "backward", None) is None or len(args) < 2:
        return original(*args, **kwargs)
    block, incoming, swap = _running.backward
    roots = {id(gradient): root for root, gradient in zip(*args[:2]) if torch.is_tensor(root)}
    if not any(id(gradient) in roots for gradient in incoming):
        return original(*args, **kwargs)
    swap.close()  # the new graph has its copies, and its hooks may step the optimizer
    # Reversible and implicit layers are no checkpoints: they work back from their outputs.
    works_back = any(name and name in block.outputs for names in block.again.operands for name in names)
    for gradient, wanted in zip(incoming, block.outputs):
        if sum(each is gradient for each in incoming) == 1 and id(gradient) in roots and not works_back:
            block.check(roots[id(gradient)], wanted)
    with _while_running("backward", None):
        result = original(*args, **kwargs)
    swap.enter_context(block.as_in_the_forward())
    return result


@Cure
def recompute_on_stashed_weights(patches: Patches) -> None:
    patched: set[type] = set()

    def context_made(context: Any) -> None:
        """Function.apply may be bound to a name already, and is C from torch 2.14. But it always makes a context."""
        owner = next(base for base in context._forward_cls.__mro__ if "forward" in vars(base))
        if owner is checkpointing.CheckpointFunction or not owner.__module__.startswith("torch."):
            _running.context = context if torch.is_grad_enabled() else None
            if owner not in patched:
                patched.add(owner)
                patches.around(owner, "forward", _function_forward)

    patches.replace(BackwardCFunction, "__init__", context_made)
    for name in {"apply", "apply_boxed"} & set(vars(BackwardCFunction)):
        patches.around(BackwardCFunction, name, _function_backward)
    around_the_engine(patches, _inner_backward)
    steps = "_checkpoint_without_reentrant_generator"  # from torch 2.14 it only passes the call on
    if hasattr(checkpointing, steps):
        patches.around(
            checkpointing, f"{steps}_impl" if hasattr(checkpointing, f"{steps}_impl") else steps, _checkpoint_steps
        )
    elif hasattr(checkpointing, "_checkpoint_without_reentrant"):
        patches.around(checkpointing, "_checkpoint_without_reentrant", _checkpoint)
    if TORCH_RELEASE >= (2, 6):  # the class has its place from then on. Before, compiled code runs eagerly in a trace.
        from torch._inductor.output_code import CompiledFxGraph

        patches.around(CompiledFxGraph, "__call__", trace_inductor_graph)
