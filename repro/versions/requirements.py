"""A requirement as the user wrote it, and the releases that satisfy it."""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..core.errors import BadInput
from .index import Index, Release
from .uv_tool import without_passwords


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
    for clause in requirement.specifier:
        if clause.operator in ("==", "===") and "*" not in clause.version:
            return clause.version
    return None


def as_pins(packages: Mapping[str, str]) -> list[str]:
    return [f"{name}=={version}" for name, version in packages.items()]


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


def out_by(date: datetime.date | None, releases: Sequence[Release]) -> list[Release]:
    """Those that are not known to have come later."""
    return [release for release in releases if not (date and release.date and release.date > date)]


def any_dated(releases: Sequence[Release]) -> bool:
    return any(release.date for release in releases)


def newest_pin_date(requirements: Sequence[Requirement], index: Index) -> datetime.date | None:
    """Raises ``BadInput`` for any requirement, pinned or not, that no release satisfies."""
    dates = []
    for requirement in requirements:
        release = admitted(requirement, index)[0]
        if pinned(requirement) and release.date:
            dates.append(release.date)
    return max(dates, default=None)
