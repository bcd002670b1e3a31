"""Watches whether dropout and BatchNorm are in training mode when a loss is computed.

torch's own layers are known by their class. A model without any may still drop out by hand. It counts as one such
layer if it draws random numbers in training mode, and none in eval mode.
"""

from __future__ import annotations

import weakref
from typing import Any, Callable

import torch
from torch.nn.parallel import DistributedDataParallel

from ...core.events.backward import Modes
from ...record.recorder import Patches
from . import places


def _depends_on_its_mode(module: Any) -> bool:
    if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
        return bool(module.track_running_stats)
    if isinstance(module, torch.nn.modules.dropout._DropoutNd):
        return bool(module.p)
    return isinstance(module, (torch.nn.RNNBase, torch.nn.MultiheadAttention)) and bool(module.dropout)


def _random_state() -> list[Any]:
    """CUDA's state may not be read while a graph is being captured."""
    on_the_gpu = torch.cuda.is_initialized() and not getattr(torch.cuda, "is_current_stream_capturing", bool)()
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if on_the_gpu else [])]


class ModeWatch:
    def __init__(self) -> None:
        self._layers: weakref.WeakKeyDictionary[Any, list[tuple[str, Any]]] = weakref.WeakKeyDictionary()
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._taken: set[str] = set()
        self._trains: dict[str, bool] = {}
        self._by_hand: dict[str, bool] = {}  # the modes of the models that have none of torch's layers
        self._state_before: list[Any] = []
        self._switching = False
        self._switched_off: str | None = None
        self._evaluated: set[str] = set()

    def install(self, patches: Patches) -> None:
        patches.around(torch.nn.Module, "train", self._train)

    def called(self, model: Any) -> None:
        """An outermost call."""
        if isinstance(model, DistributedDataParallel):  # whose own flag may not have been switched
            model = model.module
        if model not in self._layers:
            layers = [(path, module) for path, module in model.named_modules() if _depends_on_its_mode(module)]
            self._layers[model] = [(self._name(module, path), weakref.ref(module)) for path, module in layers]
        if not torch.is_grad_enabled():
            if not model.training:
                self._evaluated.update([name for name, _ in self._layers[model]] or [self._name(model)])
        elif self._layers[model]:
            for name, reference in self._layers[model]:
                self._trains[name] = self._trains.get(name, False) or bool(getattr(reference(), "training", True))
        elif next(model.parameters(), None) is not None:  # not a loss, which a script may build anew in each step
            self._state_before = self._state_before or _random_state()
            self._by_hand[self._name(model)] = self._by_hand.get(self._name(model), False) or bool(model.training)

    def take(self) -> Modes:
        """Since the last backward. A layer that ran in both modes counts as training."""
        trains, self._trains = self._trains, {}
        if self._by_hand:
            drew = not all(map(torch.equal, self._state_before, _random_state()))
            trains.update({name: training for name, training in self._by_hand.items() if training == drew})
            self._by_hand, self._state_before = {}, []
        on = tuple(name for name in trains if trains[name])
        off = tuple(name for name in trains if not trains[name])
        return Modes(on, off, self._switched_off, tuple(filter(self._evaluated.__contains__, off)))

    def _name(self, module: Any, path: str = "") -> str:
        if module not in self._names:
            name = path or type(module).__name__
            self._names[module] = f"{name} ({len(self._taken)})" if name in self._taken else name
            self._taken.add(self._names[module])
        return self._names[module]

    def _train(self, original: Callable[..., Any], module: Any, /, mode: bool = True) -> Any:
        if self._switching:  # a parent is passing it on
            return original(module, mode)
        self._switching, self._evaluated = True, set()
        self._switched_off = None if mode else places.here()
        try:
            return original(module, mode)
        finally:
            self._switching = False
