"""Loads test modules in a rank as pytest loaded them: by path, and with their assertions rewritten."""

from __future__ import annotations

import ast
import importlib.machinery
import importlib.util
import sys
from typing import Any, Mapping, Sequence

# Private, but pytest offers no other way to rewrite outside a session. Unchanged from pytest 5 to 9.
from _pytest.assertion import rewrite, util


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> Any:
        source = self.get_data(self.path)
        tree = ast.parse(source, self.path)
        rewrite.rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)


class _TestModules:
    def __init__(self, paths: Mapping[str, str]) -> None:
        self.paths = paths

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> Any:
        if name in self.paths:
            return importlib.util.spec_from_file_location(
                name, self.paths[name], loader=_Loader(name, self.paths[name])
            )
        if any(known.startswith(name + ".") for known in self.paths):
            # --import-mode=importlib names a module after folders that need not be importable.
            real = importlib.machinery.PathFinder.find_spec(name, path)
            return real or importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None


def _explain(operator: str, left: object, right: object) -> str | None:
    """pytest's diff of two values. It needs a configuration, which is built only when an assertion fails."""
    import os

    import pytest

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ.pop("PYTEST_ADDOPTS", None)
    config = pytest.Config.fromdictargs({}, ["--noconftest", "-s", "-c", os.devnull, "-p", "no:cacheprovider"])
    config.pluginmanager.register(type("Reporter", (), {"_tw": _plain_writer()})(), "terminalreporter")
    for lines in config.hook.pytest_assertrepr_compare(config=config, op=operator, left=left, right=right):
        return "\n~".join(line.replace("\n", "\\n") for line in list(lines)[:40]).replace("%", "%%")
    return None


def _plain_writer() -> Any:
    from _pytest._io import TerminalWriter

    return TerminalWriter(sys.stderr)


def _explain_if_possible(operator: str, left: object, right: object) -> str | None:
    try:
        return _explain(operator, left, right)
    except Exception:  # the assertion still shows both values
        return None


def install(paths: Mapping[str, str]) -> None:
    sys.meta_path.insert(0, _TestModules(paths))
    util._reprcompare = _explain_if_possible
