"""Where commits are checked out, built and run: a clone, in an environment that borrows the user's packages."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import shutil
import site
import venv
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from ..core.errors import BadInput
from . import pinned_import, process, scripts
from .cache import Stack
from .environments import activated
from .probes import last_error, stop_if_disk_full
from .repository import Repository, detached
from .trial import ProbeResult, Result, short

_SOURCE_FOLDERS = ("src", "lib", "python", "")  # where projects keep their package
_BUILD_SECONDS = 12 * 3600  # a first build of torch with CUDA takes hours
_HOOK = "_ddp_repro_commit"


def _source_folders(repository: Repository) -> list[str]:
    """Relative to the top of the working tree. The folder that the user named comes first."""
    folders = []
    for base in dict.fromkeys([repository.prefix, ""]):
        folders += [os.path.join(base, name) for name in _SOURCE_FOLDERS]
    return folders


def _module_names(package: str) -> Iterator[str]:
    yield from (package.replace("-", "_"), canonicalize_name(package).replace("-", "_"))
    for module, packages in importlib.metadata.packages_distributions().items():
        if canonicalize_name(package) in map(canonicalize_name, packages) and not module.startswith(("_", "test")):
            yield module


def module_of(package: str, repository: Repository, commit: str, built: bool) -> str:
    """The name that the package is imported under. A build may make it from sources of any name."""
    folders = _source_folders(repository)
    for module in filter(str.isidentifier, _module_names(package)):
        for folder in folders:
            path = os.path.join(folder, module)
            if repository.has(commit, path) or repository.has(commit, f"{path}.py"):
                return module
    if built:
        return package.replace("-", "_")
    raise BadInput(
        f"{repository.path} has no package {package} at {short(commit)}, at its top or in src, lib or python. "
        "Give the name that it is imported under, and as --repo the folder that holds it."
    )


def _users_sites() -> list[str]:
    on_the_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    personal = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [*map(os.path.abspath, on_the_path), *personal, *site.getsitepackages()]


class BuildEnvironment:
    """``build`` is a shell command. Its products stay from one commit to the next, so that it can be incremental."""

    def __init__(self, folder: Path, repository: Repository, module: str, build: str | None) -> None:
        self.stack = Stack(folder, module, platform.python_version(), {}, used=0, modules=(module,))
        self._repository, self._module, self._build = repository, module, build
        self._clone = Repository(folder / "checkout")
        self._ready: str | None = None

    @contextlib.contextmanager
    def opened(self, extra_sites: Sequence[Path]) -> Iterator[None]:
        """``extra_sites`` come before the user's own packages."""
        shutil.rmtree(self.stack.folder, ignore_errors=True)  # a search that was killed left it
        try:
            venv.create(self.stack.folder, symlinks=True)
            self._repository.clone(self._clone.path)
            self._borrow([*map(str, extra_sites), *_users_sites()])
            yield
        finally:
            shutil.rmtree(self.stack.folder, ignore_errors=True)

    def prepare(self, commit: str, log: Path) -> ProbeResult | None:
        """A skip, if the commit does not build."""
        if commit == self._ready:
            return None
        self._ready = None
        self._clone.switch_to(commit, keep_products=bool(self._build))
        if self._build:
            variables, folder = detached(activated(self.stack)), self._clone.path / self._repository.prefix
            folder.mkdir(parents=True, exist_ok=True)
            if process.run(["sh", "-c", self._build], variables, log, _BUILD_SECONDS, folder) != 0:
                output = log.read_text(errors="replace")
                stop_if_disk_full(output, log)
                return ProbeResult(
                    Result.SKIPPED, f"does not build: {last_error(output) or 'the command printed nothing'}"
                )
        self._ready = commit
        return None

    def _borrow(self, sites: list[str]) -> None:
        own = next(self.stack.folder.glob("lib/python*/site-packages"))
        sources = [str(self._clone.path / folder) for folder in _source_folders(self._repository)]
        shutil.copyfile(pinned_import.__file__, own / f"{_HOOK}.py")
        arguments = (self._module, str(own), sources, sites)
        (own / f"{_HOOK}.pth").write_text(f"import {_HOOK}; {_HOOK}.start(*{arguments!a})\n")
        for package in importlib.metadata.distributions(path=sites):  # pip too, so that a build installs only here
            scripts.add(package, self.stack.folder)
