"""The optimizer holds the tensors that the model computes with: under DDP, tensor parallelism, or a sync by hand."""

from __future__ import annotations

from typing import Any, Iterable

from .layout import HeldBack, Layout

_WHOLE = Layout()


class Ddp:
    def register(self, modules: Iterable[Any]) -> dict[int, Any]:
        return {}

    def manages(self, parameter: Any) -> bool:
        return True

    def layout(self, parameter: Any) -> Layout:
        return _WHOLE

    def in_forward(self, parameter: Any) -> Any:
        return parameter

    def held_back(self, parameter: Any) -> HeldBack | None:
        return None
