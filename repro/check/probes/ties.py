"""Watches for tied weights that torch takes apart: it makes a parameter for each layer, and says nothing."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass
from typing import Any, Callable, Iterable

import torch

from ...core.events.model import Untied
from ...record.recorder import Patches
from . import places
from .imports import after_import
from .journal import RankJournal

_TENSOR_PARALLEL = "torch.distributed.tensor.parallel"


@dataclass(frozen=True)
class _Slot:
    """Where a layer keeps a parameter. It does not keep the layer alive."""

    layer: weakref.ref[Any]
    attribute: str
    path: str

    @property
    def parameter(self) -> Any:
        held = getattr(self.layer(), "_parameters", {})  # a scripted layer's has no get()
        return dict(held.items()).get(self.attribute)


def _ties(model: Any) -> list[list[_Slot]]:
    by_parameter: dict[int, list[_Slot]] = {}
    for path, layer in model.named_modules():
        for attribute, parameter in layer._parameters.items():
            if parameter is not None:
                slot = _Slot(weakref.ref(layer), attribute, f"{path}.{attribute}".lstrip("."))
                by_parameter.setdefault(id(parameter), []).append(slot)
    return [slots for slots in by_parameter.values() if len(slots) > 1]


def _parameters_in(tie: Iterable[_Slot]) -> set[int]:
    return {id(slot.parameter) for slot in tie}


class Ties:
    """A script that assigns a copy to a layer unties it on purpose, and is not watched."""

    def __init__(self, journal: RankJournal) -> None:
        self._journal = journal
        self._broken: list[tuple[list[_Slot], str | None]] = []
        self._replacing = False

    def install(self, patches: Patches) -> None:
        # to_empty() and to() go through _apply.
        for name in ("_apply", "load_state_dict"):
            patches.around(torch.nn.Module, name, self._replace_parameters)
        after_import(
            _TENSOR_PARALLEL, lambda: patches.around(sys.modules[_TENSOR_PARALLEL], "parallelize_module", self._cut)
        )

    def step_begins(self, held: Iterable[Any]) -> None:
        """Report each tie that has not been made again, if this optimizer trains one of its parts."""
        trained = {id(parameter) for parameter in held if parameter.requires_grad} if self._broken else set()
        for tie, location in list(self._broken):
            parts = _parameters_in(tie)
            if len(parts) > 1 and id(None) not in parts and parts & trained:
                self._broken.remove((tie, location))
                self._journal.write(Untied(tuple(slot.path for slot in tie), location))

    def _cut(self, original: Callable[..., Any], /, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Scripts also pass the module by keyword."""
        return self._replace_parameters(original, module, *args, **kwargs)

    def _replace_parameters(self, original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._replacing:  # a parent is passing it on
            return original(model, *args, **kwargs)
        ties: list[list[_Slot]] = []
        with self._journal.watching("tied weights"):
            ties = _ties(model)
        self._replacing = True
        try:
            return original(model, *args, **kwargs)
        finally:
            self._replacing = False
            self._broken += [(tie, places.here()) for tie in ties if len(_parameters_in(tie)) > 1]
