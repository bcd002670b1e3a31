"""What depends on how training is spread over the ranks. To add a strategy, add its module and list it in ``_ALL``."""

from __future__ import annotations

from typing import Any, Iterable, Protocol, Sequence

from .ddp import Ddp
from .flat import Flat
from .fsdp2 import Fsdp2
from .layout import HeldBack, Layout


class Strategy(Protocol):
    """A ``parameter`` is the tensor that an optimizer holds."""

    def register(self, modules: Iterable[Any]) -> dict[int, Any]:
        """Learn what these modules hold. Returns its parameters, by the id of what stands in for each just now."""

    def manages(self, parameter: Any) -> bool: ...

    def layout(self, parameter: Any) -> Layout: ...

    def in_forward(self, parameter: Any) -> Any:
        """The tensor that the model computes with, or ``None`` if there has been none yet."""

    def held_back(self, parameter: Any) -> HeldBack | None:
        """Whether a gradient of an earlier backward is still on its way to the parameter."""


DDP: Strategy = Ddp()
_ALL: tuple[Strategy, ...] = (Fsdp2(), Flat(), DDP)


def register(modules: Sequence[Any]) -> dict[int, Any]:
    stand_ins = {}
    for strategy in _ALL:
        stand_ins.update(strategy.register(modules))
    return stand_ins


def of(parameter: Any) -> Strategy:
    return next(strategy for strategy in _ALL if strategy.manages(parameter))


def is_known(parameter: Any) -> bool:
    return of(parameter).layout(parameter).readable
