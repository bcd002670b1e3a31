"""``--keep``: the user's own installed packages, lent to other environments by symbolic links."""

from __future__ import annotations

import datetime
import importlib.metadata
import importlib.util
import platform
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ..core.errors import BadInput
from . import scripts
from .index import Index
from .requirements import parse


@dataclass(frozen=True)
class InstalledPackage:
    """An installed package. ``places`` are its files and folders at the top of site-packages."""

    name: str
    version: str
    places: tuple[Path, ...]
    needs: tuple[str, ...]

    @classmethod
    def find(cls, name: str) -> InstalledPackage | None:
        try:
            installed = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            return None
        needs = []
        for need in map(Requirement, installed.requires or ()):
            if not need.marker or need.marker.evaluate({"extra": ""}):
                needs.append(f"{canonicalize_name(need.name)}{need.specifier}")
        return cls(name, installed.version, _places(name, installed), tuple(needs))


def _places(name: str, installed: Distribution) -> tuple[Path, ...]:
    site, module = Path(str(installed.locate_file(""))).absolute(), name.replace("-", "_")
    if record := installed.read_text("RECORD"):
        tops = {line.partition(",")[0].partition("/")[0] for line in record.splitlines()}
    else:  # an old-style install, such as that of setup.py develop
        tops = set((installed.read_text("top_level.txt") or "").split())
        tops.update(folder.name for folder in site.glob(f"{module}*.egg-info"))
    places = {top: site / top for top in sorted(tops - {"", "..", "__pycache__"})}
    # What the user imports may be a checkout, or a patched copy on PYTHONPATH.
    spec = importlib.util.find_spec(module) if module.isidentifier() else None
    if spec and spec.origin and spec.submodule_search_locations:
        places[module] = Path(spec.origin).absolute().parent
    return tuple(place for place in places.values() if place.exists())


def _needed_by(packages: Sequence[InstalledPackage]) -> tuple[InstalledPackage, ...]:
    """All that is installed and that they need, however indirectly."""
    seen, found = {package.name for package in packages}, []
    pending: list[str] = []
    for package in packages:
        pending += package.needs
    if "torch" in seen:  # it does not ask for numpy, and works only with some releases of it
        pending.append("numpy")
    while pending:
        name = Requirement(pending.pop()).name
        if name not in seen and (dependency := InstalledPackage.find(name)):
            found.append(dependency)
            pending += dependency.needs
        seen.add(name)
    return tuple(found)


@dataclass(frozen=True)
class KeptPackages:
    """``named`` are never installed. Their ``dependencies`` are lent too, unless a release asks for them itself."""

    named: tuple[InstalledPackage, ...] = ()
    dependencies: tuple[InstalledPackage, ...] = ()

    @classmethod
    def checked(cls, names: Iterable[str], taken: Collection[str]) -> KeptPackages:
        """``taken`` are the packages that the search or ``--with`` chooses."""
        named = []
        for name in dict.fromkeys(names):
            if name in taken:
                raise BadInput(f"--keep names {name}, which the search or --with chooses. Leave it out of one.")
            if not (package := InstalledPackage.find(name)):
                raise BadInput(f"--keep names {name}, which is not installed here. Install it, or use --with {name}.")
            named.append(package)
        return cls(tuple(named), _needed_by(named))

    @property
    def versions(self) -> dict[str, str]:
        return {package.name: package.version for package in self.named}

    @property
    def preferences(self) -> dict[str, str]:
        return {package.name: package.version for package in self.dependencies}

    @property
    def python(self) -> str | None:
        """A compiled package runs only on the Python that it was installed for."""
        return platform.python_version() if self.named else None

    @property
    def identity(self) -> list[str]:
        return list(map(repr, (*self.named, *self.dependencies)))

    @property
    def constraints(self) -> Iterator[str]:
        for package in self.named:
            yield from package.needs

    def dates(self, index: Index) -> Iterator[datetime.date]:
        """When each came out. A build that the index does not date may need what came out today."""
        for package in self.named:
            dated = {release.version: release.date for release in index.releases(package.name)}
            yield dated.get(Version(Version(package.version).public)) or datetime.date.today()

    def lacking(self, requirements: Sequence[str]) -> list[str]:
        lent = self.versions | self.preferences
        missing = []
        for need in requirements:
            wanted = parse(need)
            if wanted.name not in lent or not wanted.specifier.contains(lent[wanted.name], prereleases=True):
                missing.append(need)
        return missing

    def stand_ins(self, folder: Path) -> Iterator[str]:
        """Requirements for empty projects, so that uv resolves around the kept versions and fetches none."""
        for package in self.named:
            project = folder / package.name
            project.mkdir()
            (project / "pyproject.toml").write_text(
                f'[project]\nname = "{package.name}"\nversion = "{package.version}"\n'
            )
            yield f"{package.name} @ {project.as_uri()}"

    def lend(self, environment: Path, installed: Container[str]) -> None:
        """Call it after the installer, which must never write through a link."""
        for package in (*self.named, *self.dependencies):
            if package.name in installed:
                continue
            for place in package.places:
                _link(place, next(environment.glob("lib/python*/site-packages")) / place.name)
            scripts.add(importlib.metadata.distribution(package.name), environment)


def _link(source: Path, target: Path) -> None:
    if not (target.is_symlink() or target.exists()):
        target.symlink_to(source)
    elif source.is_dir() and not target.is_symlink() and not (target / "__init__.py").exists():
        for child in source.iterdir():  # a namespace that several packages share, such as nvidia
            _link(child, target / child.name)
