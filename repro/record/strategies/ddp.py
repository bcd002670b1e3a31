"""Every rank holds each parameter whole: under DDP, and in a script that syncs by hand."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from .layout import HeldBack, Layout

_WHOLE = Layout()


class Ddp:
    def survey(self, modules: Iterable[Any]) -> dict[int, Any]:
        return {}

    def manages(self, parameter: Any) -> bool:
        return True

    def layout(self, parameter: Any) -> Layout:
        return _WHOLE

    def in_forward(self, parameter: Any) -> Any:
        return parameter

    def on_local_gradient(self, parameter: Any, arrived: Callable[[Any], None]) -> Callable[[], None]:
        # A tensor's hooks run before its gradient is accumulated, and DDP's reducer only after that.
        return parameter.register_hook(arrived).remove

    def reduced_gradient(self, parameter: Any) -> Any:
        return parameter.grad if parameter.is_leaf else None

    def held_back(self, parameter: Any) -> HeldBack | None:
        return None
