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


@dataclass(frozen=True)
class Python:
    version: Version
    path: Path

    @property
    def name(self) -> str:
        return f"{self.version.major}.{self.version.minor}"

    def has_wheel(self, release: Release) -> bool:
        return any(_fits(file, self.version) for file in release.files if file.tags)

    def supports(self, release: Release) -> bool:
        return _supports(release, self.version)

    def established_by(self, date: datetime.date | None) -> bool:
        """Python 3.N comes out in October of the year 2011 + N, and most packages have wheels by January."""
        return date is None or date.year > 2011 + self.version.minor


@functools.cache
def _tags(minor: int) -> frozenset[tags.Tag]:
    abi = f"cp3{minor}" + ("m" if minor < 8 else "")
    return frozenset((*tags.cpython_tags((3, minor), [abi]), *tags.compatible_tags((3, minor), f"cp3{minor}")))


def _fits(file: File, version: Version) -> bool:
    return version.base_version in file.requires_python and (not file.tags or bool(file.tags & _tags(version.minor)))


def _supports(release: Release, version: Version) -> bool:
    return any(_fits(file, version) for file in release.files)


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
    newest = {python.name: python for python in (*sorted(found, key=lambda python: python.version), ours)}
    usable = [python for python in newest.values() if python.version.major == 3 and python.version.minor >= OLDEST]
    return tuple(sorted(usable, key=lambda p: (abs(p.version.minor - ours.version.minor), p.version)))


def candidates(needs: Sequence[Sequence[Release]], wanted: str | None) -> list[Python]:
    """The Pythons to try, best first. Each of ``needs`` is the releases that would satisfy one requirement."""
    pythons = [python for python in installed() if wanted in (None, python.name, str(python.version))]
    have = ", ".join(python.name for python in sorted(installed(), key=lambda python: python.version))
    if not pythons:
        raise Uninstallable(
            f"Python {wanted} is not installed (found: {have}). Install it, for example: uv python install {wanted}"
        )
    if fitting := [p for p in pythons if all(any(map(p.supports, releases)) for releases in needs)]:
        return sorted(fitting, key=lambda p: not all(any(map(p.has_wheel, releases)) for releases in needs))
    minors = [
        f"3.{minor}"
        for minor in range(OLDEST, 30)
        if all(any(_supports(release, Version(f"3.{minor}.99")) for release in releases) for releases in needs)
    ]
    what = " with ".join(releases[0].pin if len(releases) == 1 else releases[0].package for releases in needs)
    if not minors:
        raise Uninstallable(f"no Python from 3.{OLDEST} on this platform can run {what}. Choose other releases.")
    works = ", ".join(minors) if len(minors) < 8 else f"{minors[0]} or later"
    if wanted:
        raise Uninstallable(f"{what} needs Python {works}, not {wanted}. Choose other releases or another Python.")
    raise Uninstallable(
        f"{what} needs Python {works}, which is not installed (found: {have}). "
        f"Install it, for example: uv python install {minors[0]}"
    )
