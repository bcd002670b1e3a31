"""Keeps a list of the script's models, and reads the tensors that no optimizer holds.

Those are buffers, frozen weights, a teacher, and a moving average, whether that is a model or a plain collection.
"""

from __future__ import annotations

import collections
import re
import weakref
from typing import Any, Callable, Iterator

import torch

from ....core.events.resume import Holder
from ....record.recorder import Patches
from ..journal import RankJournal
from ..sketch import Sketchbook
from ..tensors import address, local
from .scope import Collection, Scope

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|_(fsdp|checkpoint)_wrapped_module\.|_orig_mod\.")
# What a forward changes in place is a buffer or a small table. The larger weights are read only once a step.
_SMALL = 1 << 16


def _own_part(tensor: Any) -> Any:
    """ZeRO-3 empties a parameter, and keeps this rank's part in an attribute."""
    partition = getattr(tensor, "ds_tensor", None)
    return local(tensor) if partition is None else partition


def _has_values(tensor: Any) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensor.device.type != "meta"


def _named(tensors: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, tensor in tensors:
        if _has_values(tensor):
            plain = _WRAPPERS.sub("", name)
            named[name if plain in named else plain] = tensor
    return named


def _name(model: Any, scope: Scope) -> str:
    """The script's variable, or else the class of what the wrappers wrap."""
    while id(model) not in scope.variables and "module" in model._modules:
        model = model._modules["module"]
    return scope.variables.get(id(model), type(model).__name__)


def _mirrors(collection: Collection, models: list[dict[str, Any]]) -> bool:
    """Whether it has a tensor for most trainable weights of a model, as an average has, or all of them end to end."""
    shapes = collections.Counter(tuple(tensor.shape) for tensor in filter(_has_values, collection.tensors.values()))
    for weights in models:
        trainable = [weight for weight in weights.values() if weight.requires_grad] or weights.values()
        shared = shapes & collections.Counter(tuple(weight.shape) for weight in trainable)
        if "" in collection.tensors:
            if len(collection.tensors[""]) == sum(weight.numel() for weight in trainable) > 1:
                return True
        elif 2 * sum(shared.values()) > len(trainable):
            return True
    return False


class Models:
    """``called`` has the ids of the modules that the script has called, until it is cleared."""

    def __init__(self, journal: RankJournal) -> None:
        self._journal = journal
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._count = 0
        self.called: set[int] = set()

    def install(self, patches: Patches) -> None:
        for name in ("__init__", "__setstate__"):  # a copy or an unpickled model is not constructed
            patches.around(torch.nn.Module, name, self._build)

    def _build(self, original: Callable[..., None], module: Any, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        self._count += 1
        self._modules[self._count] = module

    def _outermost(self) -> dict[int, Any]:
        modules = {id(module): (number, module) for number, module in list(self._modules.items())}
        within = {id(child) for _, module in modules.values() for child in module._modules.values()}
        return dict(pair for key, pair in modules.items() if key not in within)

    def weights(self) -> Iterator[tuple[str, Any]]:
        for model in self._outermost().values():
            yield from _named(model.named_parameters()).items()

    def names(self) -> dict[int, str]:
        """Of two names for one weight, that in the model that was built first."""
        return {id(weight): name for name, weight in reversed(list(self.weights()))}

    def read(self, scope: Scope, optimized: set[int], only_small: bool = False) -> tuple[Holder, ...]:
        """``optimized`` has the ids of the tensors that optimizers hold."""
        holders, models = [], []
        addresses: set[int] = set()

        def store(tensors: dict[str, Any], buffers: Any = ()) -> Any:
            parts = ((name, _own_part(tensor)) for name, tensor in tensors.items() if id(tensor) not in optimized)
            wanted = (pair for pair in parts if not only_small or pair[0] in buffers or pair[1].numel() <= _SMALL)
            return Sketchbook(wanted).store(self._journal.trace)

        for number, model in self._outermost().items():
            weights, buffers = _named(model.named_parameters()), _named(model.named_buffers())
            models.append(weights)
            for tensor in (*weights.values(), *buffers.values()):
                addresses.update((address(tensor), address(tensor.grad) if tensor.is_leaf else 0))
            parts = list(map(id, model.modules()))
            holder = Holder(
                name=_name(model, scope),
                tensors=store({**weights, **buffers}, buffers),
                number=number,
                buffers=tuple(buffers),
                trained=not optimized.isdisjoint(map(id, weights.values())),
                called=not self.called.isdisjoint(parts),
            )
            holders += [holder] if holder.tensors else []
        for collection in scope.collections.values():
            tensors = collection.tensors.items() if _mirrors(collection, models) else ()
            own = {name: tensor for name, tensor in tensors if _has_values(tensor) and address(tensor) not in addresses}
            if own:
                holders.append(Holder(collection.path, store(own), aliases=tuple(sorted(collection.aliases))))
        return tuple(holders)
