"""From requirements and a date to the exact packages of an environment. Nothing is installed here."""

from __future__ import annotations

import datetime
import hashlib
import json
import re
import sys
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ..errors import BadInput
from . import pythons
from .index import Index, Release
from .pythons import Python
from .uv_tool import Uninstallable, cause, uv, without_passwords

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

UNKNOWN_SIZE = 5_000_000


@dataclass(frozen=True)
class Request:
    """What is wanted of an environment.

    Without ``as_of``, the date is that of the newest exact pin. ``companions`` are left out if they did not exist
    by then. ``held`` are versions to keep wherever the requirements, the Python and the date allow. Without ``python``,
    those in ``prefer`` are tried first.
    """

    requirements: tuple[str, ...]
    python: str | None = None
    as_of: datetime.date | None = None
    companions: tuple[str, ...] = ()
    held: Mapping[str, str] = field(default_factory=dict)
    prefer: tuple[str, ...] = ()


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


def parse(text: str) -> Requirement:
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise BadInput(f"{text[:80]!r} is not a requirement. Write it like torch==2.0.1 or 'numpy<2'.") from None
    if requirement.url:
        raise BadInput(
            f"{without_passwords(text)!r} names a URL. Give a name and a version, and put the file's folder in "
            "UV_FIND_LINKS."
        )
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def pinned(requirement: Requirement) -> str | None:
    exact = (s.version for s in requirement.specifier if s.operator in ("==", "===") and "*" not in s.version)
    return next(exact, None)


def admitted(requirement: Requirement, index: Index) -> list[Release]:
    """The releases that satisfy a requirement: at least one."""
    if version := pinned(requirement):
        return [index.release(requirement.name, version)]
    releases = index.require(requirement.name)
    versions = set(requirement.specifier.filter(release.version for release in releases))
    if not versions:
        raise BadInput(
            f"unknown version: no release satisfies {requirement}. "
            f"The index has {releases[0].version} to {releases[-1].version}."
        )
    return [release for release in releases if release.version in versions]


def _by(date: datetime.date | None, releases: Sequence[Release]) -> list[Release]:
    return [release for release in releases if not (date and release.date and release.date > date)]


def _seeds(python: Python, date: datetime.date | None, index: Index) -> list[Requirement]:
    """Before 3.12 every venv had setuptools, and torch 2.1, for one, uses it without saying so."""
    seeded = python.version.minor < 12 and any(map(python.has_wheel, _by(date, index.releases("setuptools"))))
    return [Requirement("setuptools")] if seeded else []


def resolve(request: Request, index: Index, downloads: Path) -> Plan:
    """Raises ``Uninstallable`` if the requirements resolve on no installed Python."""
    requirements = [parse(text) for text in request.requirements]
    needs = [admitted(requirement, index) for requirement in requirements]
    pins = [releases[0] for requirement, releases in zip(requirements, needs) if pinned(requirement)]
    date = request.as_of or max((release.date for release in pins if release.date), default=None)
    # What was asked for by name is installed even if it came later, or has no date.
    exempt = {
        requirement.name
        for requirement, releases in zip(requirements, needs)
        if pinned(requirement) or not any(release.date for release in _by(date, releases))
    }
    needs = [_by(date, releases) or releases for releases in needs]
    named = {requirement.name for requirement in requirements}
    for companion in map(parse, request.companions):
        if companion.name not in named and (releases := _by(date, admitted(companion, index))):
            requirements.append(companion)
            needs.append(releases)

    title = " ".join(request.requirements)
    candidates = sorted(pythons.candidates(needs, request.python), key=lambda p: p.name not in request.prefer)
    # A Python too new for the date is a last resort, unless all is pure Python: old sources seldom build on it, and
    # first wheels are previews (torch 1.13 has one for 3.11, in which parts of torch.distributed do not import).
    early = [python for python in candidates if not python.established_by(date)]
    failure = ""
    for python, sources in [*((p, p not in early) for p in candidates), *((p, True) for p in early)]:
        # Building torch or Bagua from source takes hours, and Bagua's setup.py downloads as it runs.
        wheels = [f"--only-binary={each[0].package}" for each in needs if any(map(python.has_wheel, each))]
        resolution = _Resolution(index, downloads, python, date, set(exempt), wheels if sources else ["--no-build"])
        try:
            plan = resolution.plan(title, [*requirements, *_seeds(python, date, index)], request)
            if sources or plan.pure:
                return plan
        except Uninstallable as error:
            if sources and not failure:
                failure = f"on Python {python.name}. {cause(str(error))}"
    raise Uninstallable(f"{title} does not resolve{f' as of {date}' if date else ''} {failure}")


@dataclass
class _Resolution:
    """uv's cutoff needs two corrections: it bars an index that gives no dates, and lets all of find-links in."""

    index: Index
    downloads: Path
    python: Python
    date: datetime.date | None
    exempt: set[str]
    wheels: list[str]
    constraints: set[str] = field(default_factory=set)

    @property
    def flags(self) -> list[str]:
        flags = [*self.index.sources.flags, *self.wheels]
        if self.date:
            flags.append(f"--exclude-newer={self.date}T23:59:59Z")
            flags += [f"--exclude-newer-package={name}=false" for name in sorted(self.exempt)]
        return flags

    def plan(self, title: str, requirements: Sequence[Requirement], request: Request) -> Plan:
        pins = {r.name: r for r in requirements if pinned(r)}
        while True:
            try:
                locked = self._compile(requirements, request.held)
            except Uninstallable as error:
                if not (undated := self._undated(str(error)) - self.exempt):
                    raise
                self.exempt |= undated
                continue
            late = [each for each in locked if each["name"] not in pins and self._late(each)]
            constraints = {f"{each['name']}!={each['version']}" for each in late} or {
                # Until it is pinned, a build such as +cpu gets the dependencies of the plain one: gigabytes of CUDA.
                f"{each['name']}=={each['version']}"
                for each in locked
                if Version(each["version"]).local
            }
            if constraints <= self.constraints:
                break
            self.constraints |= constraints
        packages = {each["name"]: each["version"] for each in locked}
        for name, requirement in pins.items():
            if name in packages and not requirement.specifier.contains(packages[name], prereleases=True):
                raise Uninstallable(f"{name} {packages[name]} was chosen for {requirement}; is there an override?")
        files = {each["name"]: (each.get("wheels") or [each["sdist"]])[0] for each in locked}
        contents = {name: file.get("hashes") or file.get("url") for name, file in files.items()}
        identity = json.dumps([str(self.python.path), str(self.python.version), packages, contents], sort_keys=True)
        key = hashlib.sha256(identity.encode()).hexdigest()[:16]
        sizes = {name: _size(file) for name, file in files.items()}
        pure = all(str(file.get("url", file.get("path"))).endswith("-none-any.whl") for file in files.values())
        return Plan(key, title, self.python, packages, sizes, tuple(self.flags), pure)

    def _compile(self, requirements: Sequence[Requirement], held: Mapping[str, str]) -> list[dict[str, Any]]:
        with tempfile.TemporaryDirectory() as folder:
            wanted, limits, lock = (Path(folder, name) for name in ("wanted.txt", "limits.txt", "pylock.toml"))
            wanted.write_text("".join(f"{requirement}\n" for requirement in requirements))
            limits.write_text("".join(f"{line}\n" for line in sorted(self.constraints)))
            common = ("--python", self.python.path, "--cache-dir", self.downloads, "-c", limits, *self.flags)
            if held:
                # uv keeps the versions in an existing output file where it can.
                kept = Path(folder, "kept.txt")
                kept.write_text("".join(f"{name}=={version}\n" for name, version in held.items()))
                uv("pip", "compile", wanted, "-o", kept, *common, settings=self.index.sources.settings)
                wanted = kept
            uv("pip", "compile", wanted, "-o", lock, *common, settings=self.index.sources.settings)
            return tomllib.loads(lock.read_text()).get("packages", [])

    def _undated(self, said: str) -> set[str]:
        """The packages that uv passed over for lack of a date, and that no other source dates."""
        files = re.findall(r"`?([\w.-]+?)-\d\S* is missing an upload date", said)
        names = {canonicalize_name(name) for name in files}
        return {name for name in names if not any(r.date for r in _by(self.date, self.index.releases(name)))}

    def _late(self, locked: Mapping[str, Any]) -> bool:
        file = (locked.get("wheels") or [locked["sdist"]])[0]
        if not self.date or "upload-time" in file:
            return False
        allowed = {release.version for release in _by(self.date, self.index.releases(locked["name"]))}
        return bool(allowed) and Version(Version(locked["version"]).public) not in allowed


def _size(file: Mapping[str, Any]) -> int:
    url = urllib.parse.urlsplit(file.get("url", ""))
    path = Path(urllib.request.url2pathname(url.path))
    return file.get("size") or (path.stat().st_size if url.scheme == "file" and path.is_file() else UNKNOWN_SIZE)
