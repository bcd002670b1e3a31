"""The releases of a package, in all the user's indexes and find-links."""

from __future__ import annotations

import bisect
import datetime
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from ..core.errors import BadInput
from . import listing
from .listing import Listed
from .sources import Sources, configured
from .uv_tool import without_passwords


@dataclass(frozen=True)
class File:
    """A wheel, or a source archive, which has no ``tags``. ``build`` is its local version, such as ``cpu``."""

    tags: frozenset[Tag]
    requires_python: SpecifierSet
    date: datetime.date | None
    yanked: bool
    build: str | None = None


@dataclass(frozen=True)
class Release:
    """Builds that differ only in a local version, such as ``+cpu``, are one release. ``build`` asks for one of them."""

    package: str
    version: Version
    files: tuple[File, ...]
    build: str | None = None

    @property
    def builds(self) -> set[str | None]:
        return {file.build for file in self.files}

    @property
    def date(self) -> datetime.date | None:
        return min((file.date for file in self.files if file.date), default=None)

    @property
    def yanked(self) -> bool:
        return all(file.yanked for file in self.files)

    @property
    def has_wheels(self) -> bool:
        return any(file.tags for file in self.files)

    @property
    def pin(self) -> str:
        return f"{self.package}=={self.version}" + (f"+{self.build}" if self.build else "")


def _describe(entry: Listed) -> tuple[str, Version, File] | None:
    filename = entry.filename
    tags: frozenset[Tag] = frozenset()
    try:
        if filename.endswith(".whl"):
            name, version, _, tags = parse_wheel_filename(filename)
        else:
            name, version = parse_sdist_filename(filename)
    except ValueError:  # an egg, a signature, a link to somewhere else
        return None
    try:
        pythons = SpecifierSet(entry.requires_python)
    except InvalidSpecifier:  # old releases say such things as ">=3.6.*"
        pythons = SpecifierSet()
    try:
        date = datetime.date.fromisoformat(entry.upload_time[: len("YYYY-MM-DD")])
    except ValueError:
        date = None
    return name, Version(version.public), File(tags, pythons, date, entry.yanked, version.local)


class Index:
    """All the configured sources as one. Each package's page is read once."""

    def __init__(self, sources: Sources | None = None) -> None:
        self.sources = sources or configured()
        self._known: dict[str, tuple[Release, ...]] = {}

    def releases(self, package: str) -> tuple[Release, ...]:
        """Oldest version first. Empty for a package that no source has."""
        name = canonicalize_name(package)
        if name not in self._known:
            files = defaultdict(list)
            for described in map(_describe, self._entries(name)):
                if described and described[0] == name:
                    files[described[1]].append(described[2])
            self._known[name] = tuple(Release(name, version, tuple(files[version])) for version in sorted(files))
        return self._known[name]

    def require(self, package: str) -> tuple[Release, ...]:
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?", package):
            raise BadInput(f"{package[:80]!r} is not a package name. Give the name alone, such as torch.")
        if releases := self.releases(package):
            return releases
        places = without_passwords(", ".join((*self.sources.indexes, *self.sources.links))) or "no index"
        raise BadInput(f"unknown package {package!r}: it has no release in {places}. Check the name and the index.")

    def release(self, package: str, version: str) -> Release:
        """A build that no source has is left open: torch calls itself 2.0.1+cu117 where its wheel says 2.0.1."""
        releases = self.require(package)
        try:
            wanted, build = Version(Version(version).public), Version(version).local
        except InvalidVersion:
            raise BadInput(f"{version[:80]!r} is not a version. Give one such as {releases[-1].version}.") from None
        for release in releases:
            if release.version == wanted:
                return replace(release, build=build) if build in release.builds else release
        place = bisect.bisect(releases, wanted, key=lambda release: release.version)
        nearest = ", ".join(str(release.version) for release in releases[max(place - 2, 0) : place + 2])
        raise BadInput(f"unknown version: the index has no {package} {version}. The nearest releases: {nearest}.")

    def _entries(self, name: str) -> Iterator[Listed]:
        indexes, certificate = self.sources.indexes, self.sources.certificate
        if indexes and all(map(_is_missing_folder, indexes)):
            raise listing.unreachable(indexes[-1], "no such folder")
        for index in indexes:
            page = "index.html" if listing.local_path(index) else ""
            yield from listing.read(f"{index}/{name}/{page}", certificate, extra=index != indexes[-1])
        for link in self.sources.links:
            yield from listing.read(link, certificate)


def _is_missing_folder(index: str) -> bool:
    folder = listing.local_path(index)
    return folder is not None and not folder.is_dir()
