"""Finding a model's updaters, which are its optimizers, schedulers and scalers, and pairing them between ranks."""

from __future__ import annotations

import gc
import itertools
from typing import Any, Callable

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.utils._pytree import tree_flatten

from .patching import Cure, Patches

_GradScaler = getattr(getattr(torch, "amp", None), "GradScaler", torch.cuda.amp.GradScaler)  # moved in torch 2.3
_creations = itertools.count(1)
# Both go by id(), as an updater need not be hashable.
_created_at: dict[int, int] = {}
_scaled_for: dict[int, set[int]] = {}  # the optimizers whose gradients a scaler has checked


def _note_creation(original: Callable[..., None], updater: Any, /, *args: Any, **kwargs: Any) -> None:
    _created_at[id(updater)] = next(_creations)
    _scaled_for.pop(id(updater), None)  # left by an earlier object at this address
    original(updater, *args, **kwargs)


def _note_scaling(original: Callable[..., None], scaler: Any, /, *args: Any, **kwargs: Any) -> None:
    _scaled_for.setdefault(id(scaler), set()).update(getattr(scaler, "_per_optimizer_states", ()))  # none if disabled
    original(scaler, *args, **kwargs)


def watch_updaters(patches: Patches) -> None:
    patches.callback(_created_at.clear)
    patches.callback(_scaled_for.clear)
    for kind in (Optimizer, lr_scheduler.LRScheduler, _GradScaler):
        patches.around(kind, "__init__", _note_creation)
    patches.around(_GradScaler, "update", _note_scaling)


def find_updaters(names: dict[Any, str]) -> list[tuple[Any, str]]:
    """The updaters of the named parameters, oldest first, each with its names. A scaler not yet used has none."""
    kinds = Optimizer, _GradScaler, lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau
    gc.collect()
    # isinstance() would ask each object for its class, which wakes lazy imports.
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    parts: set[int] = set()
    updated_by: dict[int, list[str]] = {}
    for each in found:
        parts.update(map(id, vars(each).get("_schedulers", ())))  # a SequentialLR's state holds that of its parts
        if hasattr(each, "_local_step"):  # ZeRO's inner optimizer is this rank's shard
            parts.add(id(vars(each).get("optim")))
        if isinstance(each, Optimizer):
            groups = getattr(each, "param_groups", ())
            updated_by[id(each)] = [names[p] for group in groups for p in group["params"] if p in names]
    updaters = []
    for each in sorted(found, key=lambda each: _created_at.get(id(each), 0)):
        is_scaler = isinstance(each, _GradScaler)
        optimizers = _scaled_for.get(id(each), ()) if is_scaler else (id(each), id(vars(each).get("optimizer")))
        updated = {name for optimizer in optimizers for name in updated_by.get(optimizer, ())}
        unused_scaler = is_scaler and id(each) not in _scaled_for and each.is_enabled()
        if (updated or unused_scaler) and id(each) not in parts:
            updaters.append((each, " ".join(sorted(updated))))
    return updaters


def _differences(first: Any, second: Any) -> int:
    return sum(str(a) != str(b) for a, b in itertools.zip_longest(tree_flatten(first)[0], tree_flatten(second)[0]))


def pair_updaters(updaters: list[Any], own: list[Any], theirs: list[Any], cure: Cure) -> dict[int, int]:
    """By position, each updater's counterpart on another rank. ``own`` and ``theirs`` hold (class, names, state).

    One that has none is this rank's own. Of several that fit, the nearest in state wins, then the nearest in age.
    """
    pairs: dict[int, int] = {}
    for kind in {kind for kind, _, _ in own}:
        here = [i for i, each in enumerate(own) if each[0] == kind]
        there = [j for j, each in enumerate(theirs) if each[0] == kind and each[1]]
        fitting = [(i, j) for i, j in itertools.product(here, there) if own[i][1] in (theirs[j][1], "")]
        ranked = []
        for i, j in fitting:
            has_rival = any((k == i) != (m == j) for k, m in fitting)  # comparing states is slow, and seldom needed
            distance = _differences(own[i][2], theirs[j][2]) if has_rival else 0
            ranked.append((not own[i][1], distance, abs(here.index(i) - there.index(j)), i, j))
        for *_, i, j in sorted(ranked):
            if i not in pairs and j not in pairs.values():
                pairs[i] = j
        for i, k in itertools.combinations([i for i in here if i in pairs and id(updaters[i]) not in _created_at], 2):
            alike_here = own[i][1] == own[k][1] and not _differences(own[i][2], own[k][2])
            if alike_here and _differences(theirs[pairs[i]][2], theirs[pairs[k]][2]):
                raise cure.refusal(
                    f"this rank has two of {kind} that are older than the fix, and cannot tell which is which. "
                    "Apply the fix before they are built."
                )
    return pairs
