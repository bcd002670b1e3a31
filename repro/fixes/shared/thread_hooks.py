"""Setting hooks for saved tensors in every thread, and keeping them on under torch.func."""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Any, Callable, Iterator

import torch

from .engine import around_the_engine
from .patching import Patches
from .stash import is_compiling


@contextlib.contextmanager
def _forbid_other_hooks(original: Callable[..., Any], error_message: str) -> Iterator[None]:
    """torch.func forbids all hooks. The fix's can bear it, and the others still get torch's error."""
    this_thread.catch_up()
    before, this_thread.forbidden = this_thread.forbidden, error_message
    try:
        yield
    finally:
        this_thread.forbidden = before


_older_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # than the fix, and still without hooks


class _ThreadHooks(threading.local):
    """Each thread has hooks of its own, which can be set only from within it."""

    pair: Any = ()  # to pack and to unpack, set on the class for all threads
    hooks: Any = None
    forbidden = ""

    def turn_on(self) -> None:
        if self.hooks is None:
            self.hooks = torch.autograd.graph.saved_tensors_hooks(*self.pair)
            self.hooks.__enter__()

    def turn_off(self) -> None:
        if self.hooks is not None:
            vars(self).pop("hooks").__exit__()

    def catch_up(self) -> None:
        if not is_compiling() and threading.current_thread() in _older_threads:
            _older_threads.discard(threading.current_thread())
            self.turn_on()


this_thread = _ThreadHooks()


def _run_thread(original: Callable[..., None], thread: Any) -> None:
    this_thread.turn_on()
    try:
        original(thread)
    finally:
        this_thread.turn_off()


def _after_catching_up(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not is_compiling():
        this_thread.catch_up()
    return original(*args, **kwargs)


def save_through(pack: Callable[[Any], Any], unpack: Callable[[Any], Any], patches: Patches) -> None:
    _ThreadHooks.pair = pack, unpack
    if hasattr(torch.autograd.graph, "disable_saved_tensors_hooks"):
        patches.around(torch.autograd.graph, "disable_saved_tensors_hooks", _forbid_other_hooks)
    this_thread.turn_on()
    patches.callback(this_thread.turn_off)  # so undo() belongs in the thread that called apply()
    patches.around(threading.Thread, "_bootstrap_inner", _run_thread)
    _older_threads.update(set(threading.enumerate()) - {threading.current_thread()})
    patches.callback(_older_threads.clear)
    if _older_threads:
        patches.around(torch.nn.Module, "__getattr__", _after_catching_up)
        patches.around(torch.autograd.function.FunctionCtx, "save_for_backward", _after_catching_up)  # compiled code
        around_the_engine(patches, _after_catching_up)
