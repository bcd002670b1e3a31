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


def after_import(name: str, callback: Callable[[], None]) -> None:
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _AfterImport(name, callback))
