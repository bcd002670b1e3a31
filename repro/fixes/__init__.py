"""Minimal patches for known bugs, applied by bug id.

    from repro import fixes

    with fixes.applied("static-graph-accumulation"):
        trainer.fit(model)

Each other file here is one fix, and ``shared/`` holds what several need. A fix has ``apply()``, which may be repeated
and raises ``RuntimeError`` where it cannot take effect, and ``undo()``. One that only changes a setting is a
workaround, and names it in ``SETTING``.
"""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import pkgutil
from pathlib import Path
from typing import Any, Iterator

from ..core.errors import BadInput, CannotRun, unknown

__all__ = ["FixRefused", "active", "applied", "apply", "available"]


class FixRefused(CannotRun):
    """The fix cannot take effect in this process."""


# Two bugs with one cure have one file.
_CURED_WITH: dict[str, str] = {"join-zero-accumulation": "join-zero-stale-shard"}
_holds: dict[str, int] = {}  # in the order applied; how many callers want each fix


def available() -> tuple[str, ...]:
    """The ids of the bugs that have a fix."""
    files = [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__) if not module.ispkg]
    return tuple(sorted([*files, *_CURED_WITH]))


def active() -> tuple[str, ...]:
    """The fixes that are applied now."""
    return tuple(_holds)


def source(bug_id: str) -> Path:
    if bug_id not in available():
        raise BadInput(unknown("fix", bug_id, available()))
    return Path(__file__).with_name(_CURED_WITH.get(bug_id, bug_id).replace("-", "_") + ".py")


def setting(bug_id: str) -> str:
    """What a workaround sets, or the empty string. For ranks, which cannot import the catalogue."""
    return getattr(_module(bug_id), "SETTING", "")


def apply(*ids: str) -> None:
    """Apply fixes for the rest of this process, and in those that it starts with ``multiprocessing``.

    If one refuses, none of them is applied.
    """
    for bug_id in ids:
        source(bug_id)
    for done, bug_id in enumerate(ids):
        try:
            _module(bug_id).apply()
        except (RuntimeError, ImportError) as error:
            _release(ids[:done])
            raise FixRefused(f"the fix for {bug_id} cannot take effect: {error}") from error
        _holds[bug_id] = _holds.get(bug_id, 0) + 1
        _process_settings()[__name__] = _Inheritance()


@contextlib.contextmanager
def applied(*ids: str) -> Iterator[None]:
    """Apply fixes for the length of a ``with`` block. One that was active before stays active."""
    apply(*ids)
    try:
        yield
    finally:
        _release(ids)


def _module(bug_id: str) -> Any:
    return importlib.import_module(f"{__name__}.{source(bug_id).stem}")


def _release(ids: tuple[str, ...]) -> None:
    for bug_id in reversed(ids):
        _holds[bug_id] -= 1
        if not _holds[bug_id]:
            del _holds[bug_id]
            if source(bug_id) not in map(source, _holds):
                _module(bug_id).undo()
    if not _holds:
        _process_settings().pop(__name__, None)


def _process_settings() -> dict[str, object]:
    # Every Process copies this private dict from its parent and is pickled with it (Python 3.4 and up).
    # Without it, the ranks of ddp_spawn and mp.spawn would start unpatched.
    return multiprocessing.current_process()._config  # type: ignore[attr-defined]


class _Inheritance:
    """Applies the parent's fixes in a spawned child, as it is unpickled there."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, active()


def _inherit(*ids: str) -> _Inheritance:
    apply(*ids)
    return _Inheritance()
