"""Runs as each Python of a build environment starts, so that the package under test is always the commit's.

A path would not do: the user's working tree comes before it whenever a command runs there, or from there.
It is copied out of this package, and imports nothing from it.
"""

from __future__ import annotations

import site
import sys
from importlib.machinery import ModuleSpec, PathFinder


class CommitFinder:
    def __init__(self, module: str, folders: list[str]) -> None:
        self._module, self._folders = module, folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._module:
            return None
        spec = PathFinder.find_spec(name, self._folders)
        if not spec:
            raise ModuleNotFoundError(f"No module named {name!r} at this commit", name=name)
        return spec


def start(module: str, own_site: str, sources: list[str], borrowed_sites: list[str]) -> None:
    """What a build command installs into ``own_site`` comes before the sources, and all else after them."""
    for folder in sources:
        spec = PathFinder.find_spec(module, [folder])
        if spec and spec.origin:  # its siblings too, such as torchgen
            sys.path.append(folder)
            break
    for folder in borrowed_sites:
        site.addsitedir(folder)
    sys.meta_path.insert(0, CommitFinder(module, [own_site, *sources]))
