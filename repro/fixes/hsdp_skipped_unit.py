"""Fix for hsdp-skipped-unit.

With the all-reduce put off, a unit keeps one flat partial sum, and adds it to its next reduction as if that were of
the same parameters. If the unit is skipped there is none, and if other parameters are used they are mixed up. So a
parameter that has a part in the sum takes part in each reduction until it is sent, with zeros if need be, and the
sum is laid out anew when another parameter comes in.

Upstream: no report found.
Versions: torch 2.6 to 2.14.
"""

from __future__ import annotations

import inspect
import weakref
from typing import Any, Callable

import torch

from .shared.patching import Cure, Patches, apply_and_undo

_held: weakref.WeakSet[Any] = weakref.WeakSet()  # FSDP's records of the parameters that have a part in a partial sum


def _post_backward(original: Callable[..., None], unit: Any, *args: Any) -> None:
    for record in filter(_held.__contains__, unit.fsdp_params):
        parameter = record.unsharded_param
        unused = parameter.grad is None and getattr(record, "unsharded_accumulated_grad", None) is None
        if unit._partial_reduce_output is None:
            _held.discard(record)
        elif unused and unit.reduce_grads:
            parameter.grad = torch.zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))
    original(unit, *args)


def _widened(partial: Any, records: list[Any]) -> Any:
    sizes = [record.padded_sharded_param_size.numel() for record in records]
    if partial.numel() == sum(sizes):
        return partial
    wider, start = partial.new_zeros(sum(sizes)), 0
    for record, part in zip(records, wider.split(sizes)):
        if record in _held:
            part.copy_(partial[start : start + part.numel()])
            start += part.numel()
    if start != partial.numel():
        raise reduce_what_is_held.refusal("a partial sum is older than the fix. Apply it between optimizer steps.")
    return wider


def _reduce(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    if given["partial_reduce_output"] is not None:
        with torch.get_device_module(given["device"]).stream(given["reduce_scatter_stream"]):
            given["partial_reduce_output"] = _widened(given["partial_reduce_output"], given["fsdp_params"])
    if given["all_reduce_group"] is not None and not given["all_reduce_grads"]:
        _held.update(given["fsdp_params"])
    return original(*call.args, **call.kwargs)


@Cure
def reduce_what_is_held(patches: Patches) -> None:
    try:
        from torch.distributed.fsdp._fully_shard import _fsdp_param_group as units
    except ImportError as error:
        raise RuntimeError(f"torch {torch.__version__} has no fully_shard. Run without this fix.") from error
    if "partial_reduce_output" not in inspect.signature(units.foreach_reduce).parameters:
        raise RuntimeError(f"torch {torch.__version__} keeps partial sums elsewhere. Use set_requires_gradient_sync().")
    patches.around(units.FSDPParamGroup, "post_backward", _post_backward)
    patches.around(units, "foreach_reduce", _reduce)


apply, undo = apply_and_undo("hsdp-skipped-unit", reduce_what_is_held)
