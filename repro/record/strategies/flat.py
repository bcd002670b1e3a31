"""FSDP1 and DeepSpeed's ZeRO-3, where one parameter is now a whole tensor and now a flat piece of it, or nothing.

Little more needs to be known of them: their gradients are compared by a projection that ignores the layout.
"""

from __future__ import annotations

from typing import Any

from .ddp import Ddp
from .layout import Layout

# The attributes of FSDP1's flat parameter, of its views, and of a parameter under ZeRO-3.
_MARKS = ("_is_flat_param", "_fsdp_flattened", "ds_id")
_UNREADABLE = Layout(readable=False)


def parts_of(tensor: Any) -> list[tuple[Any, slice]]:
    """The parameters in FSDP1's flat one, each with its place. Only ``use_orig_params`` keeps them."""
    held = iter(getattr(tensor, "_params", None) or ())
    parts, start = [], 0
    for size, padding in zip(getattr(tensor, "_numels_with_padding", ()), getattr(tensor, "_is_padding_mask", ())):
        parameter = None if padding else next(held, None)
        if parameter is not None:
            parts.append((parameter, slice(start, start + size)))
        start += size
    return parts


class Flat(Ddp):
    def manages(self, parameter: Any) -> bool:
        return any(hasattr(parameter, mark) for mark in _MARKS)

    def layout(self, parameter: Any) -> Layout:
        return _UNREADABLE
