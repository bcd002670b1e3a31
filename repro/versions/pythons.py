"""The Pythons on this machine, and which of them a release supports."""

from __future__ import annotations

import datetime
import functools
import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging import tags
from packaging.version import Version

from .index import File, Release
from .uv_tool import Uninstallable, uv

OLDEST = 7  # uv cannot drive an older Python 3
_FAR_FUTURE = 30  # a minor version that stands for "no upper limit"
_MOST_LISTED = 7  # no wheel is built for more Pythons than this, so a longer list has no upper limit


Needs = Sequence[Sequence[Release]]  # for each requirement, the releases that would satisfy it


@dataclass(frozen=True)
class Python:
    version: Version
    path: Path

    @property
    def name(self) -> str:
        return f"{self.version.major}.{self.version.minor}"

    def has_wheel(self, release: Release) -> bool:
        return any(file.tags for file in _usable_files(release, self.version))

    def supports(self, release: Release) -> bool:
        return bool(_usable_files(release, self.version))

    def has_wheels_for(self, needs: Needs) -> bool:
        return all(any(map(self.has_wheel, releases)) for releases in needs)

    def established_by(self, date: datetime.date | None) -> bool:
        """Python 3.N comes out in October of the year 2011 + N, and most packages have wheels by January."""
        return date is None or date.year > 2011 + self.version.minor


@functools.cache
def _tags(minor: int) -> frozenset[tags.Tag]:
    abi = f"cp3{minor}" + ("m" if minor < 8 else "")
    return frozenset((*tags.cpython_tags((3, minor), [abi]), *tags.compatible_tags((3, minor), f"cp3{minor}")))


def _fits(file: File, version: Version) -> bool:
    return version.base_version in file.requires_python and (not file.tags or bool(file.tags & _tags(version.minor)))


def _usable_files(release: Release, version: Version) -> list[File]:
    return [file for file in release.files if _fits(file, version)]


@functools.cache
def installed() -> tuple[Python, ...]:
    """One CPython of each minor version, the nearest to our own first."""
    ours = Python(Version(".".join(map(str, sys.version_info[:3]))), Path(sys.executable).resolve())
    found = []
    # A shim answers only for the versions that are selected, so pyenv's own are taken by their full path.
    path = [folder for folder in os.get_exec_path() if Path(folder).name != "shims"]
    listed = uv(
        *("python", "list", "--only-installed", "--output-format=json", "--no-cache"),
        settings={"PATH": os.pathsep.join(path)},
    )
    for entry in json.loads(listed):
        if entry["implementation"] == "cpython" and entry["variant"] == "default":
            found.append(Python(Version(entry["version"]), Path(entry["path"]).resolve()))
    for executable in Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv").glob("versions/*/bin/python"):
        if re.fullmatch(r"3\.\d+\.\d+", executable.parents[1].name):
            found.append(Python(Version(executable.parents[1].name), executable.resolve()))
    of_minor = {}
    for python in sorted(found, key=lambda python: python.version):
        if python.version.major == 3 and python.version.minor >= OLDEST:
            of_minor[python.name] = python
    of_minor[ours.name] = ours
    return tuple(sorted(of_minor.values(), key=lambda p: (abs(p.version.minor - ours.version.minor), p.version)))


def _meets(version: Version, needs: Needs) -> bool:
    usable_files = functools.partial(_usable_files, version=version)
    return all(any(map(usable_files, releases)) for releases in needs)


def candidates(needs: Needs, wanted: str | None) -> list[Python]:
    """The Pythons to try, best first."""
    pythons = [python for python in installed() if wanted in (None, python.name, str(python.version))]
    if not pythons:
        raise Uninstallable(f"Python {wanted} is {_not_installed(str(wanted))}")
    fitting = [python for python in pythons if _meets(python.version, needs)]
    if not fitting:
        raise Uninstallable(_why_none_fits(needs, wanted))
    return sorted(fitting, key=lambda python: not python.has_wheels_for(needs))


def _not_installed(remedy: str) -> str:
    have = ", ".join(python.name for python in sorted(installed(), key=lambda python: python.version))
    return f"not installed (found: {have}). Install it, for example: uv python install {remedy}"


def _why_none_fits(needs: Needs, wanted: str | None) -> str:
    minors = []
    for minor in range(OLDEST, _FAR_FUTURE):
        last_patch = Version(f"3.{minor}.99")
        if _meets(last_patch, needs):
            minors.append(f"3.{minor}")
    what = " with ".join(releases[0].pin if len(releases) == 1 else releases[0].package for releases in needs)
    if not minors:
        return f"no Python from 3.{OLDEST} on this platform can run {what}. Choose other releases."
    works = ", ".join(minors) if len(minors) <= _MOST_LISTED else f"{minors[0]} or later"
    if wanted:
        return f"{what} needs Python {works}, not {wanted}. Choose other releases or another Python."
    return f"{what} needs Python {works}, which is {_not_installed(minors[0])}"
