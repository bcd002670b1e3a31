"""Routes calls through our code in a way that ``torch.compile`` neither traces nor compiles."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

_FRAMES: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)  # from torch 2.0
_set_compiler: Callable[[Any], Any] = _FRAMES.set_eval_frame if _FRAMES else lambda compiler: None
is_compiling: Callable[[], bool] = (
    getattr(getattr(torch, "compiler", None), "is_compiling", None)  # from torch 2.3
    or getattr(torch._utils, "is_compiling", None)
    or (lambda: False)
)


def _never_compile(function: Any) -> None:
    """What it calls may still be compiled, and a compiled caller may still trace through it."""
    if hasattr(_FRAMES, "set_code_exec_strategy"):  # from torch 2.7
        actions = _FRAMES._FrameAction
        _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    elif _FRAMES:
        _FRAMES.skip_code(function.__code__)


def _with_compiler(compiler: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _set_compiler(compiler)
    try:
        return original(*args, **kwargs)
    finally:
        _set_compiler(None)


_never_compile(_with_compiler)


def intercept(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A stand-in for ``original`` that calls ``wrapper(original, ...)``, unless the call is traced into a graph."""
    # A backward calls our hooks on tensors, so the compiler stays off for all of it.
    resumes = getattr(original, "__name__", "") != "backward"

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        compiler = _set_compiler(None)
        if compiler is None:
            return wrapper(original, *args, **kwargs)
        try:
            resumed = functools.partial(_with_compiler, compiler, original) if resumes else original
            return wrapper(resumed, *args, **kwargs)
        finally:
            _set_compiler(compiler)

    _never_compile(patched)
    return patched
