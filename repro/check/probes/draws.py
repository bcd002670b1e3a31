"""Notes the script's own shuffles, and the noise that it draws in two of its steps.

The ranks should shuffle alike before they share out the data, and should each draw noise of their own.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import random
import sys
from types import FrameType, ModuleType
from typing import Any, Callable

import torch

from ...core.events.samples import NoiseDrawn, Shuffled
from ...record.interception import is_compiling
from ...record.recorder import Patches
from . import places
from .imports import after_import
from .journal import RankJournal

_NORMAL, _UNIFORM = ("randn", "randn_like", "normal"), ("rand", "rand_like")
# After the first step, by when a script has compiled what it will. Two steps tell fresh noise from a constant.
_NOISE_FROM, _NOISE_UNTIL = 1, 3
_MOST_EVENTS = 256  # of each kind, so that a loop of draws costs little
_VALUES = 16  # of a tensor: random floats are not equal by chance


def _digest(values: Any) -> str:
    if hasattr(values, "shape"):
        values = values[:_VALUES].reshape(-1)[: _VALUES**2].tolist()
    return hashlib.sha256(ascii(values[: _VALUES**2]).encode()).hexdigest()[:16]


def _pools(frame: FrameType, size: int, shuffled: Any) -> tuple[str, ...]:
    """The arrays that the shuffle may be of: those of its length that are in scope, or held by a local object."""
    at_hand = [*frame.f_locals.values(), *frame.f_globals.values()]
    for local in list(frame.f_locals.values()):
        if not isinstance(local, (type, ModuleType)):
            at_hand += getattr(local, "__dict__", {}).values()
    digests = set()
    for value in at_hand:
        if type(value).__name__ in ("Tensor", "ndarray", "memmap") and value.shape[:1] == (size,):
            is_an_order = value is shuffled or (value.ndim == 1 and "int" in str(value.dtype))
            digests.update([] if is_an_order else [_digest(value)])
    return tuple(sorted(digests))


def _within_a_layer() -> bool:
    """Uniform noise there is the mask of a dropout or a stochastic depth, which ranks commonly share."""
    return any(isinstance(places.first_argument(frame), torch.nn.Module) for frame in places.frames())


class Draws:
    def __init__(self, journal: RankJournal) -> None:
        self._journal = journal
        self._noises = Patches()
        self._shuffles = self._noted = 0

    def install(self, patches: Patches) -> None:
        # torch.device() looks its functions up once, and must find the ones that torch itself calls (from 2.0).
        with contextlib.suppress(ImportError):
            importlib.import_module("torch.utils._device")._device_constructors()
        patches.around(torch, "randperm", self._shuffle)
        # TorchScript knows a function by its identity.
        torch.jit._builtins._register_builtin(torch.randperm, "aten::randperm")
        patches.around(random, "shuffle", self._shuffle)
        after_import("numpy.random", functools.partial(self._install_in_numpy, patches))

    def _install_in_numpy(self, patches: Patches) -> None:
        for name in ("permutation", "shuffle"):
            patches.around(sys.modules["numpy.random"], name, self._shuffle)

    def stepped(self, steps: int) -> None:
        if steps == _NOISE_FROM:
            for name in (*_NORMAL, *_UNIFORM):
                self._noises.around(torch, name, functools.partial(self._draw, name in _UNIFORM))
            # A distribution's rsample draws with this.
            self._noises.around(torch.Tensor, "normal_", functools.partial(self._draw, False))
        elif steps == _NOISE_UNTIL:
            self._noises.close()

    def _shuffle(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if is_compiling() or not self._journal.active or self._shuffles >= _MOST_EVENTS:
            return result
        frame, shuffled = places.caller(), args[0] if result is None and args else result
        if places.is_users(frame) and torch.is_grad_enabled() and _is_a_plain_sequence(shuffled):
            self._shuffles += 1
            with self._journal.watching("a shuffle"):
                pools = _pools(frame, len(shuffled), shuffled)
                self._journal.write(Shuffled(places.here(), len(shuffled), _digest(shuffled), pools))
        return result

    def _draw(self, uniform: bool, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        noise = original(*args, **kwargs)
        if is_compiling() or not self._journal.active or self._noted >= _MOST_EVENTS:
            return noise
        if _is_a_plain_sequence(noise) and noise.numel() > 1 and not (uniform and _within_a_layer()):
            self._noted += 1
            with self._journal.watching("random numbers"):
                self._journal.write(NoiseDrawn(places.here(), len(noise), _digest(noise)))
        return noise


def _is_a_plain_sequence(value: Any) -> bool:
    """With values that can be read, which those of a meta tensor, or of one under vmap, cannot."""
    if type(value) is torch.Tensor:
        wrapped = getattr(getattr(torch._C, "_functorch", None), "is_functorch_wrapped_tensor", lambda tensor: False)
        return value.dim() > 0 and not value.is_meta and not wrapped(value)
    return type(value).__name__ in ("list", "ndarray")
