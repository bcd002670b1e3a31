"""Sees a checkpoint being written or read, by the three calls that every framework ends up in.

They are those of ``torch.save``, of safetensors and of ``torch.distributed.checkpoint``.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import threading
import time
from typing import Any, Callable, Iterable, Iterator, Mapping

import torch

from ....core.events.resume import Loaded, Position, Saved
from ....record.recorder import Patches
from .. import places
from ..imports import after_import
from ..journal import RankJournal
from ..tensors import address
from .writers import Writers

DCP = "torch.distributed.checkpoint"
# Where several are on the stack, the first is the one that the user has chosen.
_FRAMEWORKS = ("lightning.pytorch", "pytorch_lightning", "transformers.trainer", "accelerate", "deepspeed", DCP)
_DEPTH = 5  # a checkpoint's list of models' state dict
_MOST_ITEMS = 256  # of one container: the first weights tell as much as all


def _contents(value: Any, key: object = "", depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """All that is nested in a saved object, each under its last key."""
    yield str(key), value
    if depth and isinstance(value, (Mapping, list, tuple)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for name, item in itertools.islice(items, _MOST_ITEMS):
            yield from _contents(item, name, depth - 1)


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _path(target: Any) -> str:
    """Of a path, an open file, or a reader or writer of a distributed checkpoint. Empty for a buffer in memory."""
    for candidate in (target, getattr(target, "path", None), getattr(target, "name", None)):
        if isinstance(candidate, (str, os.PathLike)):
            return os.path.abspath(os.fsdecode(candidate))
    return ""


def _target(args: Iterable[Any], kwargs: Mapping[str, Any]) -> str:
    return next(filter(None, map(_path, (*args, *kwargs.values()))), "")


def _framework() -> str:
    modules = [str(frame.f_globals.get("__name__")) for frame in places.frames()]
    found = next((name for name in _FRAMEWORKS if any(module.startswith(name) for module in modules)), "")
    return "lightning" if "lightning" in found else found.replace(".trainer", "")


class Saves:
    """``weights`` gives the models' weights by name. ``on_save`` is called before a checkpoint's first file is written.

    Whatever is saved between two backwards or steps is one checkpoint.
    """

    def __init__(
        self, journal: RankJournal, weights: Callable[[], Iterable[tuple[str, Any]]], on_save: Callable[[], None]
    ) -> None:
        self._journal, self._weights, self._on_save = journal, weights, on_save
        self._thread = threading.local()
        self._saved: Saved | None = None
        self._asked: Saved | None = None  # where the script took a state dict, which a thread may go on to write
        self._with_optimizer = self._audits = False
        self._in_memory: Saved | None = None
        self._names = {"weight", "bias"}  # the last parts of the names of weights
        self.writers = Writers()
        self.loads = 0

    def install(self, patches: Patches) -> None:
        def patch(homes: Iterable[str], names: str, wrapper: Callable[..., Any]) -> None:
            """All homes get the same stand-in, so that it can still be pickled by its name."""
            first, *others = [sys.modules[home] for home in homes]
            for name in filter(vars(first).__contains__, names.split()):
                patches.around(first, name, wrapper)
                for other in others:
                    patches.replace(other, name, getattr(first, name))

        def in_safetensors() -> None:
            patch(["safetensors.torch"], "save_file save", self._save)
            patch(["safetensors.torch"], "load_file", self._load)

        def in_dcp() -> None:
            patch([f"{DCP}.state_dict_saver", DCP], "save async_save save_state_dict", self._save_distributed)
            patch([f"{DCP}.state_dict_loader", DCP], "load load_state_dict", self._load_distributed)

        patch(["torch.serialization", "torch"], "save", self._save)
        patch(["torch.serialization", "torch"], "load", self._load)
        after_import("safetensors.torch", in_safetensors)
        after_import(DCP, in_dcp)
        patches.around(torch.nn.Module, "state_dict", functools.partial(self._state_dict, False))
        patches.around(torch.optim.Optimizer, "state_dict", functools.partial(self._state_dict, True))

    def take(self, position: Position) -> Saved | None:
        """What has been saved since the last call."""
        saved, with_optimizer = self._saved, self._with_optimizer
        self._saved = self._asked = self._in_memory = None
        self._with_optimizer = False
        return saved and dataclasses.replace(saved, position=position, with_optimizer=with_optimizer)

    # Saving

    def _here(self, path: str = "") -> Saved:
        return Saved(Position(), time.time(), places.here(), _framework(), path)

    def _state_dict(self, of_optimizer: bool, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._journal.active:
            self._with_optimizer |= of_optimizer
            if not self._asked:
                self._asked = self._here()
                self.writers.expect()
        return original(*args, **kwargs)

    @contextlib.contextmanager
    def _outermost(self) -> Iterator[bool]:
        """A distributed checkpoint calls ``torch.save`` and ``torch.load`` itself."""
        nested = getattr(self._thread, "inside", False)
        self._thread.inside = True
        try:
            yield self._journal.active and not nested
        finally:
            self._thread.inside = nested

    def _is_a_checkpoint(self, contents: list[tuple[str, Any]]) -> bool:
        """And no cache of data, nor a model's predictions."""
        for key, value in contents:
            if isinstance(value, (torch.nn.Module, torch.optim.Optimizer)) or key == "param_groups":
                return True
            if isinstance(value, torch.Tensor) and _last_part(key) in self._names:
                return True
        return False

    def _learn_the_names(self) -> None:
        self._names.update(_last_part(name) for name, _ in self._weights())

    def _shares_weights(self, contents: list[tuple[str, Any]]) -> bool:
        live = {address(weight) for _, weight in self._weights() if weight.requires_grad} - {0}
        return any(isinstance(value, torch.Tensor) and address(value) in live for _, value in contents)

    def _note(self, saved: Saved) -> None:
        if self._saved:
            shared = self._saved.shares_weights or saved.shares_weights
            self._saved = dataclasses.replace(self._saved, shares_weights=shared)
            return
        self._on_save()
        self._saved = saved
        self._journal.advance()
        self._journal.beat(self.writers.script)  # a writer in native code may keep the heartbeat's thread from running

    def _save(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._outermost() as watched:
            if watched:
                with self._journal.watching("a save"):
                    saved, *rest = (*args, *kwargs.values())
                    self._saving(list(_contents(saved)), _target(rest[:1], {}))
            return original(*args, **kwargs)

    def _saving(self, contents: list[tuple[str, Any]], path: str) -> None:
        self._learn_the_names()
        if not self._is_a_checkpoint(contents) and not self._shares_weights(contents):
            return
        saved = self._here(path)
        if self.writers.enlist():
            shared = self._shares_weights(contents) and not self.writers.is_awaited()
            saved = dataclasses.replace(self._asked or saved, path=path, background=True, shares_weights=shared)
        if path:
            self._note(saved)
            return
        # Lightning writes such a buffer to a file. Others send it to the ranks.
        self._in_memory = saved
        if not self._audits:
            self._audits = True
            sys.addaudithook(self._audit)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self._in_memory and arguments[2] & os.O_TRUNC and self._journal.active:
            path = _path(arguments[0])
            if path and os.path.dirname(path) != str(self._journal.folder):
                saved, self._in_memory = self._in_memory, None
                self._note(dataclasses.replace(saved, path=path))

    def _save_distributed(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._outermost() as watched:
            if watched:
                self.writers.enlist()
                saved = self._here(_target(args, kwargs))
                self._note(dataclasses.replace(saved, framework=saved.framework or DCP))
            result = original(*args, **kwargs)
        future = getattr(result, "upload_completion", result)
        if watched and hasattr(future, "done"):
            self.writers.add(future)
        return result

    # Loading

    def _loaded(self, path: str) -> None:
        with contextlib.suppress(OSError):  # it was no file
            self._journal.write_once(Loaded(path, os.stat(path).st_mtime, places.here()))
            self.loads += 1

    def _load(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A script may load before it has ranks, or a model to compare the names with."""
        nested = getattr(self._thread, "inside", False)
        result = original(*args, **kwargs)
        if not nested and not torch.utils.data.get_worker_info():
            with self._journal.watching("a load"):
                if not self._journal.trace or not self._journal.trace.steps:  # a dataset may load every sample
                    self._learn_the_names()
                if self._is_a_checkpoint(list(_contents(result))):
                    self._loaded(_target(args[:1], kwargs))
        return result

    def _load_distributed(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._loaded(_target(args, kwargs))
        with self._outermost():
            return original(*args, **kwargs)
