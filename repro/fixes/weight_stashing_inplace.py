"""Fix for weight-stashing-inplace.

Autograd saves the weights themselves for the backward, and a pipeline stage overwrites them while micro-batches are in
flight. So a hook keeps a copy of each weight that is saved, and the backward gets the copy if the weight has changed.
Activations keep their version check. A checkpoint is recomputed on the weights of its forward.

Upstream: https://github.com/hku-systems/vpipe/issues/3
Versions: torch 1.5 and later.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from .shared.patching import Cure, Patches, apply_and_undo
from .shared.recomputation import measured_hooks, recompute_on_stashed_weights
from .shared.stash import TORCH_RELEASE, Stash, is_dense, is_transformed, is_weight, same_values, was_saved_unfilled
from .shared.thread_hooks import save_through, this_thread


class _SavedWeight(Stash):
    """A hook may keep the weight's memory or the weight itself, and ``weight.data = other`` changes only the latter."""

    def __init__(self, weight: Any) -> None:
        super().__init__(weight.detach())
        self.leaf = weight if weight.grad_fn is None else self.tensor  # a view would keep its own graph alive

    def is_stale(self) -> bool:
        was_swapped = self.leaf.data_ptr() != self.tensor.data_ptr()
        return super().is_stale() or (was_swapped and not same_values(self.leaf, self.copy))


def _stashing_hooks(pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> tuple[Any, Any]:
    def stashing_pack(tensor: Any) -> Any:
        if is_transformed(tensor):
            with torch.enable_grad():  # torch.func has a graph for each level, and detach() would cut the outer ones
                return pack(tensor.clone().data), None
        if not is_weight(tensor):
            return pack(tensor), None
        if is_dense(tensor):
            return pack(tensor), _SavedWeight(tensor)
        return pack(tensor.detach().clone()), None

    def stashing_unpack(packed: Any) -> Any:
        theirs, stash = packed
        return stash.copy if stash and stash.is_stale() and not was_saved_unfilled() else unpack(theirs)

    return stashing_pack, stashing_unpack


def _keep(tensor: Any) -> tuple[Any, int | None]:
    if is_transformed(tensor):
        return tensor, None
    return tensor.detach(), None if is_weight(tensor) else tensor._version


# So marked, they are not taken for the user's hooks, about which a selective checkpoint warns in torch 2.16.
vars(_keep).update(_checkpoint_internal=True, _user_hooks=None)


def _check_version(kept: tuple[Any, int | None]) -> Any:
    tensor, version = kept
    if version not in (None, tensor._version):  # torch leaves this check to whoever sets hooks
        raise stash_saved_weights.refusal(
            "one of the variables needed for gradient computation has been modified by an inplace operation. It is an "
            f"activation of shape {list(tensor.shape)}, and only weights are stashed. Use the out-of-place form."
        )
    return tensor


def _build_hooks(original: Callable[..., None], hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
    """Only the innermost hooks run, so anyone's must stash. A checkpoint's keep nothing, and are measured instead."""
    this_thread.catch_up()
    recomputes = getattr(pack_hook, "__module__", None) == "torch.utils.checkpoint"
    pack, unpack = (measured_hooks if recomputes else _stashing_hooks)(pack_hook, unpack_hook)

    def pack_unless_forbidden(tensor: Any) -> Any:
        if pack_hook is not _keep and this_thread.forbidden:
            raise RuntimeError(this_thread.forbidden)
        return pack(tensor)

    uncompiled = getattr(torch, "_disable_dynamo", lambda hook: hook)  # hooks also run between compiled graphs
    # wraps() keeps the attributes by which torch knows its own hooks.
    original(hooks, functools.wraps(pack_hook)(uncompiled(pack_unless_forbidden)), uncompiled(unpack))


def _call_on_copies(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Before torch 1.10 there is no hook for saving, so a module's call runs on copies of its parameters."""
    # jit.trace would record the copies. Lightning's training_step runs inside the call, and may step the optimizer.
    if not torch.is_grad_enabled() or torch._C._get_tracing_state() or hasattr(type(module), "training_step"):
        return original(module, *args, **kwargs)
    lent = []
    for owner in module.modules():
        for name, parameter in list(owner._parameters.items()):
            if type(parameter) is torch.nn.Parameter:  # not a copy that an outer call has lent, nor a lazy one
                owner._parameters[name] = copy = parameter.clone()
                lent.append((owner._parameters, name, parameter, parameter._version, copy))
    try:
        return original(module, *args, **kwargs)
    finally:
        for table, name, parameter, version, copy in lent:
            table[name] = parameter
            if parameter._version == version:  # keep what a layer wrote to its weights, as max_norm does
                parameter.data.copy_(copy.data)


@Cure
def stash_saved_weights(patches: Patches) -> None:
    if TORCH_RELEASE < (1, 10):
        return patches.around(torch.nn.Module, "__call__", _call_on_copies)
    patches.around(torch.autograd.graph.saved_tensors_hooks, "__init__", _build_hooks)
    save_through(_keep, _check_version, patches)


apply, undo = apply_and_undo("weight-stashing-inplace", stash_saved_weights, recompute_on_stashed_weights)
