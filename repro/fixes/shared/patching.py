"""Putting patches on, and taking them off again in any order."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from typing import Any, Callable

_INHERITED = object()


class Patches(contextlib.ExitStack):
    """Closing it puts back all that it has replaced, and runs what was given to ``callback``."""

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self.callback(_put_back, owner, name, vars(owner).get(name, _INHERITED))
        setattr(owner, name, value)

    def around(self, owner: Any, name: str, patch: Callable[..., Any]) -> None:
        """Route ``owner.name(...)`` through ``patch(original, ...)``."""
        original, below, live = getattr(owner, name), vars(owner).get(name, _INHERITED), [True]

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return patch(original, *args, **kwargs) if live else original(*args, **kwargs)

        def take_off() -> None:
            live.clear()
            if vars(owner).get(name) is layer:
                _put_back(owner, name, below)
            else:  # another patch lies on top, so this one only passes calls on until that comes off
                vars(patched)["_ddp_repro_below"] = below

        vars(patched).pop("_ddp_repro_below", None)  # wraps() copies attributes
        layer = staticmethod(patched) if isinstance(inspect.getattr_static(owner, name), staticmethod) else patched
        self.callback(take_off)
        setattr(owner, name, layer)


def _put_back(owner: Any, name: str, value: Any) -> None:
    while hasattr(getattr(value, "__func__", value), "_ddp_repro_below"):
        value = getattr(value, "__func__", value)._ddp_repro_below
    if value is _INHERITED:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


class Cure:
    """Decorates a function that makes patches. They are made once, however many fixes ask for them."""

    def __init__(self, install: Callable[[Patches], None]) -> None:
        self.install = install
        # Kept on sys, as two standalone files can each hold a copy of one cure.
        cures = vars(sys).setdefault("_ddp_repro_cures", {})
        self.patches, self.bugs = cures.setdefault(install.__name__, (Patches(), []))

    def hold(self, bug: str) -> None:
        self.bugs.append(bug)
        if len(self.bugs) == 1:
            self.install(self.patches)

    def release(self, bug: str) -> None:
        self.bugs.remove(bug)
        if not self.bugs:
            self.patches.close()

    def refusal(self, problem: str) -> RuntimeError:
        """The error that stops a job, by the name of each fix that asked for this cure."""
        return RuntimeError(f"{', '.join(dict.fromkeys(self.bugs))}: {problem}")


def apply_and_undo(bug: str, *cures: Cure) -> tuple[Callable[[], None], Callable[[], None]]:
    """A fix's two functions. Either may be repeated, and an ``apply()`` that raises leaves nothing behind."""
    held: list[Cure] = []

    def undo() -> None:
        while held:
            held.pop().release(bug)

    def apply() -> None:
        try:
            for cure in cures[len(held) :]:
                held.append(cure)
                cure.hold(bug)
        except BaseException:
            undo()
            raise

    return apply, undo
