"""The catalogue's bugs across the releases of one package, and whether the catalogue agrees."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .. import catalogue, reproductions
from ..catalogue import Bug
from ..core.errors import BadInput
from ..core.outcome import Environment
from . import pythons
from .environments import Builder
from .index import Index, Release
from .journal import journal
from .probe_runner import ExtraPackages, ProbeRunner
from .probes import Probe
from .trial import History, HistoryEntry, Purpose, Result, Trial

DEFAULT_RELEASES = 8  # about two years of torch, at gigabytes and a minute a release


@dataclass(frozen=True)
class HistoryRequest:
    """Without ``versions``, the newest minor releases. Without ``bugs``, those that the package is known for."""

    package: str
    versions: Sequence[str]
    bugs: Sequence[str]
    others: tuple[str, ...]
    probe_for: Callable[[Bug], Probe]
    keep: tuple[str, ...] = ()


def known_for(package: str) -> list[Bug]:
    """The bugs that have a reproduction, and a range of this package's releases in the catalogue."""
    reproducible = reproductions.available()
    return [bug for bug in catalogue.bugs() if bug.id in reproducible and package in _packages_of([bug])]


def _packages_of(bugs: Sequence[Bug]) -> list[str]:
    packages = set()
    for bug in bugs:
        for affected in bug.affected:
            packages.add(affected.package)
    return sorted(packages)


def newest_minors(releases: Sequence[Release]) -> list[Release]:
    """The last release of each of the newest minor versions that a Python here can run."""
    last_of_minor = {}
    for release in releases:
        if release.yanked or release.version.is_prerelease:
            continue
        if any(python.supports(release) for python in pythons.installed()):
            last_of_minor[release.version.major, release.version.minor] = release
    return list(last_of_minor.values())[-DEFAULT_RELEASES:] or [releases[-1]]


def _named(package: str, versions: Sequence[str], index: Index) -> list[Release]:
    """Each once, the oldest first."""
    releases = {index.release(package, version) for version in versions}
    return sorted(releases, key=lambda release: release.version)


def history(asked: HistoryRequest, builder: Builder) -> History:
    bugs = list(map(catalogue.find, dict.fromkeys(asked.bugs)))
    published = builder.index.require(asked.package)
    package = published[0].package
    if not (bugs := bugs or known_for(package)):
        packages = _packages_of(catalogue.bugs())
        raise BadInput(f"no known bug depends on {package}. Choose from {', '.join(packages)}, or name one with --bug.")
    releases = _named(package, asked.versions, builder.index) or newest_minors(published)
    probes, companions, identities = [], [], []
    for bug in bugs:
        probe = asked.probe_for(bug)
        probes.append(probe)
        companions.append(probe.companions(package, (*asked.others, *asked.keep)))
        identities.append(probe.identity)
    extras = ExtraPackages.checked(package, asked.others, builder.index, asked.keep)
    identity = ["history", [release.pin for release in releases], identities, extras.identity]
    entries: list[HistoryEntry] = []
    with journal(builder, identity) as opened:
        for release in releases:
            for bug, probe, needed in zip(bugs, probes, companions):
                name = f"{bug.id} on {package} {release.version}"
                trial = opened.earlier.get(name)
                if trial is None or trial.result is Result.SKIPPED:
                    builder.progress(f"trying {name} ({len(entries) + 1} of {len(releases) * len(probes)})")
                    trial = ProbeRunner(builder, opened).run(
                        probe, release, [extras.request(release, needed)], Purpose.SEARCH
                    )
                    opened.add(name, trial)
                builder.progress(f"  {name}: {trial.seen}")
                entries.append(HistoryEntry(bug.id, trial, _affected(bug, trial)))
    return History(package, tuple(entries))


def _affected(bug: Bug, trial: Trial) -> bool | None:
    if not trial.packages:
        return None
    versions = {"torch": ""}
    for field in dataclasses.fields(Environment):
        if version := {**trial.packages, **trial.kept}.get(field.name.replace("_", "-")):
            versions[field.name] = version
    return bug.affects(Environment(**versions, origins=()))
