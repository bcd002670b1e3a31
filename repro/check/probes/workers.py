"""Finds the random generators that a DataLoader's workers have each got a copy of, and draw from in step."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import os
import pickle
import random
import sys
from pathlib import Path
from typing import Any, Callable, Iterator

import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils import fetch

from ...record.recorder import Patches

_GENERATORS = ("Generator", "RandomState", "Random")
_DEPTH = 4  # a subset's dataset's list of transforms' generator
_MOST_ITEMS = 32  # a longer list holds samples, not transforms


def state_of(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        state = generator.get_state().tolist()
    elif hasattr(generator, "get_state"):
        state = generator.get_state()
    else:
        state = generator.getstate() if hasattr(generator, "getstate") else generator.bit_generator.state
    return hashlib.sha256(pickle.dumps(state)).hexdigest()


def is_generator(value: Any) -> bool:
    kind = type(value)
    return kind.__name__ in _GENERATORS and kind.__module__.startswith(("torch", "numpy", "random"))


def _held(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if is_generator(value):
        yield name, value
    elif depth and isinstance(value, (list, tuple)):
        for index, item in enumerate(value if len(value) <= _MOST_ITEMS else ()):
            yield from _held(f"{name}[{index}]", item, depth)
    elif depth and not isinstance(value, (type, type(sys))):
        for attribute, item in getattr(value, "__dict__", {}).items():
            yield from _held(f"{name}.{attribute}", item, depth - 1)
        for variable, item in getattr(getattr(type(value), "__getitem__", None), "__globals__", {}).items():
            if is_generator(item):
                yield variable, item


def _generators(dataset: Any, collate: Any) -> dict[str, Any]:
    found = {"torch's global generator": torch.default_generator, "Python's random": random}
    if "numpy" in sys.modules:
        found["numpy.random"] = sys.modules["numpy"].random
    found.update(_held("dataset", dataset, _DEPTH))
    found.update(_held("collate_fn", collate, _DEPTH))
    return found


class Workers:
    """Each worker leaves a note of its first batch in the job's folder, under its process id.

    Only for a dataset with indices: the workers of a stream may share one shuffle on purpose, and split it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._noted = 0

    def install(self, patches: Patches) -> None:
        patches.around(fetch._MapDatasetFetcher, "fetch", self._fetch)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """A worker has no journal, and must not fail for us. Its rank raises the error in ``in_step``."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(OSError):  # the controller has gone, and its folder too
                (self._folder / f"{os.getpid()}.worker-error").write_text(f"{type(error).__name__}: {error}")

    def _fetch(self, original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        if self._noted == os.getpid() or get_worker_info() is None:
            return original(fetcher, indices)
        self._noted, generators, before = os.getpid(), {}, {}
        with self._noting_failure():
            generators = _generators(fetcher.dataset, fetcher.collate_fn)
            before = {name: state_of(generator) for name, generator in generators.items()}
        batch = original(fetcher, indices)
        with self._noting_failure():
            moves = []
            for name, generator in generators.items():
                if state_of(generator) != before[name]:
                    moves.append([name, before[name], state_of(generator)])
            (self._folder / f"{os.getpid()}.worker").write_text(json.dumps(moves))
        return batch

    def in_step(self, workers: list[int]) -> list[str]:
        """The generators that went from the same state to the same state in two of these workers."""
        moves: collections.Counter[tuple[str, ...]] = collections.Counter()
        for pid in workers:
            failure = self._folder / f"{pid}.worker-error"
            if failure.exists():
                raise RuntimeError(f"a worker could not read its generators: {failure.read_text()}")
            with contextlib.suppress(OSError, ValueError):  # it has not got that far
                moves.update(map(tuple, json.loads((self._folder / f"{pid}.worker").read_text())))
        return [move[0] for move, count in moves.items() if count > 1]
