"""Watches whether dropout and BatchNorm are in training mode when a loss is computed."""

from __future__ import annotations

import weakref
from typing import Any, Callable

import torch

from ...core.events.backward import Modes
from ...record.recorder import Patches
from . import places


def _depends_on_its_mode(module: Any) -> bool:
    if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
        return bool(module.track_running_stats)
    is_dropout = "drop" in type(module).__name__.lower()
    for name, value in vars(module).items():
        if type(value) is float and 0 < value < 1 and ("drop" in name or (is_dropout and name == "p")):
            return True
    return False


class ModeWatch:
    def __init__(self) -> None:
        self._layers: weakref.WeakKeyDictionary[Any, list[tuple[str, Any]]] = weakref.WeakKeyDictionary()
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._trains: dict[str, bool] = {}
        self._switching = False
        self._switched_off: str | None = None
        self._evaluated: set[str] = set()

    def install(self, patches: Patches) -> None:
        patches.around(torch.nn.Module, "train", self._train)

    def called(self, model: Any) -> None:
        """An outermost call."""
        if model not in self._layers:
            self._layers[model] = self._find_layers(model)
        if torch.is_grad_enabled():
            for name, reference in self._layers[model]:
                self._trains[name] = self._trains.get(name, False) or bool(getattr(reference(), "training", True))
        elif not model._modules.get("module", model).training:  # DDP's own flag may not have been switched
            self._evaluated.update(name for name, _ in self._layers[model])

    def take(self) -> Modes:
        """Since the last backward. A layer that ran in both modes counts as training."""
        trains, self._trains = self._trains, {}
        on = tuple(name for name in trains if trains[name])
        off = tuple(name for name in trains if not trains[name])
        return Modes(on, off, self._switched_off, tuple(filter(self._evaluated.__contains__, off)))

    def _find_layers(self, model: Any) -> list[tuple[str, Any]]:
        layers = []
        for path, module in model.named_modules():
            if not _depends_on_its_mode(module):
                continue
            if module not in self._names:
                name, taken = path or type(module).__name__, set(self._names.values())
                while name in taken:
                    name += "'"
                self._names[module] = name
            layers.append((self._names[module], weakref.ref(module)))
        return layers

    def _train(self, original: Callable[..., Any], module: Any, /, mode: bool = True) -> Any:
        if self._switching:  # a parent is passing it on
            return original(module, mode)
        self._switching, self._evaluated = True, set()
        self._switched_off = None if mode else places.here()
        try:
            return original(module, mode)
        finally:
            self._switching = False
