"""Stages a future torch: runs a script, and deletes a name as soon as the module that has it is imported.

python without_name.py MODULE:NAME SCRIPT [ARGUMENT ...]
"""

import functools
import runpy
import sys
from importlib.machinery import PathFinder

MODULE, _, NAME = sys.argv[1].partition(":")


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name != MODULE:
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_then_delete(module):
            run(module)
            *owners, last = NAME.split(".")
            delattr(functools.reduce(getattr, owners, module), last)

        spec.loader.exec_module = run_then_delete
        return spec


# Behind check's own finders, so that the name has gone by the time that they look for it.
sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder())
del sys.argv[:2]
runpy.run_path(sys.argv[0], run_name="__main__")
