"""Asks uv for the exact packages that meet some requirements, on one Python and as of one date."""

from __future__ import annotations

import datetime
import json
import re
import tempfile
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from .cache import key_of
from .index import Index
from .kept import KeptPackages
from .listing import local_path
from .pythons import Python
from .requirements import any_dated, as_pins, out_by, pinned
from .uv_tool import Uninstallable, uv

UNKNOWN_SIZE = 5_000_000  # a guess for a file that the index gives no size; the cache is measured again after a build


@dataclass(frozen=True)
class Plan:
    """Equal files on an equal Python give an equal ``key``, however they were asked for. Sizes are of downloads."""

    key: str
    title: str
    python: Python
    packages: Mapping[str, str]
    sizes: Mapping[str, int]
    flags: tuple[str, ...]
    pure: bool
    kept: KeptPackages


@dataclass(frozen=True)
class _Locked:
    """A package in uv's lock file. ``file`` is the entry of its first wheel, or else of its source archive."""

    name: str
    version: str
    file: Mapping[str, Any]

    @property
    def pure(self) -> bool:
        return str(self.file.get("url", self.file.get("path"))).endswith("-none-any.whl")

    @property
    def size(self) -> int:
        path = local_path(self.file.get("url", ""))
        return self.file.get("size") or (path.stat().st_size if path and path.is_file() else UNKNOWN_SIZE)


@dataclass
class Resolution:
    """uv's cutoff needs two corrections: it bars an index that gives no dates, and lets all of find-links in."""

    index: Index
    downloads: Path
    python: Python
    date: datetime.date | None
    exempt: set[str]
    wheels: list[str]
    kept: KeptPackages
    constraints: set[str] = field(default_factory=set)

    @property
    def flags(self) -> list[str]:
        flags = [*self.index.sources.flags, *self.wheels]
        if self.date:
            flags.append(f"--exclude-newer={self.date}T23:59:59Z")
            for name in sorted(self.exempt):
                flags.append(f"--exclude-newer-package={name}=false")
        return flags

    def plan(self, title: str, requirements: Sequence[Requirement], held: Mapping[str, str]) -> Plan:
        pins = {requirement.name: requirement for requirement in requirements if pinned(requirement)}
        locked = self._settled(requirements, held, pins)
        packages, contents, sizes, pure = {}, {}, {}, True
        for package in locked:
            pin = pins.get(package.name)
            if pin and not pin.specifier.contains(package.version, prereleases=True):
                raise Uninstallable(f"{package.name} {package.version} was chosen for {pin}; is there an override?")
            packages[package.name] = package.version
            contents[package.name] = package.file.get("hashes") or package.file.get("url")
            sizes[package.name] = package.size
            pure = pure and package.pure
        parts = [str(self.python.path), str(self.python.version), packages, contents, *self.kept.identity]
        identity = json.dumps(parts, sort_keys=True)
        return Plan(key_of(identity), title, self.python, packages, sizes, tuple(self.flags), pure, self.kept)

    def _settled(
        self, requirements: Sequence[Requirement], held: Mapping[str, str], pins: Container[str]
    ) -> list[_Locked]:
        """Resolves again until uv's answer calls for no further correction."""
        while True:
            try:
                locked = self._compile(requirements, held)
            except Uninstallable as error:
                if not (undated := self._undated(str(error)) - self.exempt):
                    raise
                self.exempt |= undated
                continue
            corrections = self._corrections(locked, pins)
            if corrections <= self.constraints:
                return locked
            self.constraints |= corrections

    def _corrections(self, locked: Sequence[_Locked], pins: Container[str]) -> set[str]:
        too_late, local_builds = set(), set()
        for package in locked:
            if package.name not in pins and self._late(package):
                too_late.add(f"{package.name}!={package.version}")
            # Until it is pinned, a build such as +cpu gets the dependencies of the plain one: gigabytes of CUDA.
            if Version(package.version).local:
                local_builds.add(f"{package.name}=={package.version}")
        return too_late or local_builds

    def _compile(self, requirements: Sequence[Requirement], held: Mapping[str, str]) -> list[_Locked]:
        with tempfile.TemporaryDirectory() as folder:
            wanted, limits, lock = Path(folder, "wanted.txt"), Path(folder, "limits.txt"), Path(folder, "pylock.toml")
            _write_lines(wanted, [*requirements, *self.kept.stand_ins(Path(folder))])
            _write_lines(limits, [*sorted(self.constraints), *self.kept.constraints])
            common = ("--python", self.python.path, "--cache-dir", self.downloads, "-c", limits, *self.flags)
            if held:
                # uv keeps the versions in an existing output file where it can.
                preferred = Path(folder, "preferred.txt")
                _write_lines(preferred, as_pins(held))
                uv("pip", "compile", wanted, "-o", preferred, *common, settings=self.index.sources.settings)
                wanted = preferred
            uv("pip", "compile", wanted, "-o", lock, *common, settings=self.index.sources.settings)
            entries = tomli.loads(lock.read_text(encoding="utf-8")).get("packages", [])
        locked = []
        for entry in entries:
            if entry["name"] in self.kept.versions:
                continue
            file = entry["wheels"][0] if entry.get("wheels") else entry["sdist"]
            locked.append(_Locked(entry["name"], entry["version"], file))
        return locked

    def _undated(self, said: str) -> set[str]:
        """The packages that uv passed over for lack of a date, and that no other source dates."""
        files = re.findall(r"`?([\w.-]+?)-\d\S* is missing an upload date", said)
        undated: set[str] = set()
        for name in map(canonicalize_name, files):
            in_time = out_by(self.date, self.index.releases(name))
            if not any_dated(in_time):
                undated.add(name)
        return undated

    def _late(self, package: _Locked) -> bool:
        """Whether uv took a file without a date, of a release that another source dates after ours."""
        if not self.date or "upload-time" in package.file:
            return False
        allowed = {release.version for release in out_by(self.date, self.index.releases(package.name))}
        return bool(allowed) and Version(Version(package.version).public) not in allowed


def _write_lines(file: Path, lines: Iterable[object]) -> None:
    file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", errors="surrogateescape")
