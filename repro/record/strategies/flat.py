"""FSDP1 and DeepSpeed's ZeRO-3, where one parameter is now a whole tensor and now a flat piece of it, or nothing.

No more needs to be known of them: their gradients are compared by a projection that ignores the layout.
"""

from __future__ import annotations

from typing import Any

from .ddp import Ddp
from .layout import Layout

# The attributes of FSDP1's flat parameter, of its views, and of a parameter under ZeRO-3.
_MARKS = ("_is_flat_param", "_fsdp_flattened", "ds_id")
_UNREADABLE = Layout(readable=False)


class Flat(Ddp):
    def manages(self, parameter: Any) -> bool:
        return any(hasattr(parameter, mark) for mark in _MARKS)

    def layout(self, parameter: Any) -> Layout:
        return _UNREADABLE
