"""Searches what the running script can reach through its variables, for state that is in no model and no optimizer.

That finds a moving average in a dict or in a class of its own, and the script's own random generators.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any, Iterator

import torch

from .. import places
from ..workers import is_generator

_DEPTH = 6  # a trainer's handler's list's callback's average's tensors
_MOST_OBJECTS = 4000  # a few milliseconds. The nearest come first.
_MOST_ITEMS = 64  # a longer list or dict that does not hold tensors holds data
_OPAQUE = (type, ModuleType, FunctionType, MethodType, str, bytes, int, float, type(None), torch.Tensor)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))  # hooks, and what the list of models has


@dataclass
class Collection:
    """A dict or a list of tensors, or one flat tensor. ``aliases`` are the last parts of all the paths to it."""

    path: str
    tensors: dict[str, Any]
    aliases: set[str] = field(default_factory=set)


@dataclass
class Scope:
    """``variables`` has the path to each model, by its id."""

    collections: dict[int, Collection] = field(default_factory=dict)
    generators: dict[str, Any] = field(default_factory=dict)
    variables: dict[int, str] = field(default_factory=dict)


def _variables() -> Iterator[tuple[str, Any]]:
    """Of the script's frames, and the object of each library's method that is running, such as a trainer."""
    for frame in places.frames():
        if places.is_users(frame):
            yield from list(frame.f_locals.items())
            yield from list(frame.f_globals.items())
        elif not places.ours(frame.f_code.co_filename) and frame.f_code.co_varnames[:1] == ("self",):
            owner = places.first_argument(frame)
            yield type(owner).__name__, owner


def _items(value: Any) -> list[tuple[Any, Any]]:
    """Without running any code of the script's, as a lazy mapping or a property would."""
    kind = type(value)
    if issubclass(kind, dict):
        return list(dict.items(value)) if dict.__len__(value) <= _MOST_OBJECTS else []
    if kind in (list, tuple):
        return list(enumerate(value)) if len(value) <= _MOST_OBJECTS else []
    return []


def _attributes(value: Any) -> list[tuple[str, Any]]:
    try:
        held = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    if type(value).__module__.startswith("deepspeed"):  # its buffers for gradients have the shapes of weights
        return list(held.get("_modules", {}).items())
    if issubclass(type(value), torch.optim.Optimizer):  # these are read with the optimizer
        return [(name, item) for name, item in held.items() if name not in ("state", "param_groups")]
    items = [*held.items(), *held.get("_modules", {}).items()] if _is_a_model(value) else list(held.items())
    return [(name, item) for name, item in items if name not in _OF_EVERY_MODULE]


def _is_a_model(value: Any) -> bool:
    return issubclass(type(value), torch.nn.Module)


def _is_a_tensor(value: Any) -> bool:
    """A ShardedTensor is left over from loading FSDP1's state dict. Nothing trains it, and most calls on it raise."""
    return issubclass(type(value), torch.Tensor) and type(value).__name__ != "ShardedTensor"


def _key(key: Any, index: int) -> str:
    """An address, or a parameter that serves as a key, means nothing in another process."""
    return key if isinstance(key, str) else str(index)


def search() -> Scope:
    scope = Scope()
    seen: set[int] = set()
    queue = collections.deque((name, name, value, _DEPTH) for name, value in _variables() if not name.startswith("__"))
    while queue and len(seen) < _MOST_OBJECTS:
        path, name, value, depth = queue.popleft()
        if id(value) in scope.collections:
            scope.collections[id(value)].aliases.add(name)
        elif _is_a_tensor(value) and type(value) is not torch.nn.Parameter and value.dim() == 1:
            scope.collections[id(value)] = Collection(path, {"": value}, {name})
        if id(value) in seen or issubclass(type(value), _OPAQUE):
            continue
        seen.add(id(value))
        if is_generator(value):
            scope.generators[path] = value
            continue
        if _is_a_model(value) and "._" not in path:  # the user would not know a framework's private attribute
            scope.variables[id(value)] = path
        items = _items(value)
        if items and _is_a_tensor(items[0][1]):
            tensors = {_key(key, index): item for index, (key, item) in enumerate(items) if _is_a_tensor(item)}
            scope.collections[id(value)] = Collection(path, tensors, {name})
        if depth:
            for index, (key, item) in enumerate(items if len(items) <= _MOST_ITEMS else ()):
                queue.append((f"{path}[{_key(key, index)}]", _key(key, index), item, depth - 1))
            queue.extend((f"{path}.{key}", key, item, depth - 1) for key, item in _attributes(value))
    return scope
