"""Packs a function call for the ranks."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

from ..core.errors import BadInput
from .inside.job import PICKLE_PROTOCOL


def pack(function: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    """What can be imported goes by name. Lambdas, local functions and ``__main__`` go by value."""
    if not callable(function):
        raise BadInput(f"the ranks need a function to call, and got {function!r}. Pass it as spawn(function, *args).")
    try:
        return cloudpickle.dumps((function, args), PICKLE_PROTOCOL)
    except Exception as error:
        name = getattr(function, "__qualname__", type(function).__name__)
        raise BadInput(
            f"no rank was started: {name} or its arguments cannot be pickled ({error}). "
            "Create such objects inside the function."
        ) from error


def rewritten_modules() -> tuple[tuple[str, str], ...]:
    """The name and path of each test module and conftest that pytest has loaded."""
    if "_pytest" not in sys.modules:
        return ()
    found = []
    for name, module in list(sys.modules.items()):
        namespace = object.__getattribute__(module, "__dict__") if isinstance(module, type(sys)) else {}
        path = namespace.get("__file__")
        if not path or name.partition(".")[0] == __name__.partition(".")[0]:
            continue
        # With --assert=plain nothing is rewritten, but importlib mode still needs the path.
        named_like_a_test = name.rpartition(".")[2].startswith(("test_", "conftest")) or name.endswith("_test")
        if ("@pytest_ar" in namespace or named_like_a_test) and "-packages" not in path:
            found.append((name, path))
    return tuple(found)
