"""Acts on a library once the script has imported it, and never imports it first."""

from __future__ import annotations

import sys
from typing import Any, Callable


class _AfterImport:
    """A finder that calls back once a module has been run."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next((spec for spec in specs if spec), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_then_call(module: Any) -> None:
                run(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._callback()

            spec.loader.exec_module = run_then_call
        return spec


def _after_it_has_run(spec: Any, callback: Callable[[], None]) -> None:
    """For a module that is being run now, too late for a finder. Python clears this flag as the import ends."""

    class Noticing(type(spec)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value:
                after_import(spec.name, callback)  # an import that failed may be tried again

    spec.__class__ = Noticing


def after_import(name: str, callback: Callable[[], None]) -> None:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if name not in sys.modules:
        sys.meta_path.insert(0, _AfterImport(name, callback))
    elif getattr(spec, "_initializing", False):  # it is what imports torch, as accelerate does, and is not yet complete
        _after_it_has_run(spec, callback)
    else:
        callback()
