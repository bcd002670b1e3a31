"""The catalogue's bugs across the releases of one package, and whether the catalogue agrees."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from .. import catalogue, reproductions
from ..catalogue import Bug
from ..errors import BadInput
from ..outcome import Environment
from . import pythons
from .bench import Bench, Beside
from .bug_probe import BugProbe
from .environments import Builder
from .index import Release
from .journal import journal
from .trial import History, Purpose, Result, Sighting, Trial

DEFAULT_RELEASES = 8


@dataclass(frozen=True)
class Survey:
    """Without ``versions``, the newest minor releases. Without ``bugs``, those that the package is known for."""

    package: str
    versions: Sequence[str]
    bugs: Sequence[str]
    others: tuple[str, ...]
    timeout: float


def known_for(package: str) -> list[Bug]:
    """The bugs that have a reproduction, and a range of this package's releases in the catalogue."""
    bugs = (bug for bug in catalogue.bugs() if bug.id in reproductions.available())
    return [bug for bug in bugs if any(affected.package == package for affected in bug.affected)]


def newest_minors(releases: Sequence[Release]) -> list[Release]:
    """The last release of each of the newest minor versions that a Python here can run."""
    usable = [
        release
        for release in releases
        if not (release.yanked or release.version.is_prerelease)
        and any(python.supports(release) for python in pythons.installed())
    ]
    minors = {(release.version.major, release.version.minor): release for release in usable}
    return list(minors.values())[-DEFAULT_RELEASES:] or [releases[-1]]


def history(survey: Survey, builder: Builder) -> History:
    bugs = [catalogue.find(bug) for bug in dict.fromkeys(survey.bugs)]
    published = builder.index.require(survey.package)
    package = published[0].package
    if not (bugs := bugs or known_for(package)):
        packages = sorted({affected.package for bug in catalogue.bugs() for affected in bug.affected})
        raise BadInput(f"no known bug depends on {package}. Choose from {', '.join(packages)}, or name one with --bug.")
    chosen = {builder.index.release(package, version) for version in survey.versions}
    releases = sorted(chosen, key=lambda release: release.version) or newest_minors(published)
    probes = [BugProbe(bug, survey.timeout) for bug in bugs]
    companions = [probe.companions(package, survey.others) for probe in probes]
    beside = Beside.checked(package, survey.others, builder.index)
    identity = ["history", [release.pin for release in releases], [probe.identity for probe in probes], survey.others]
    sightings: list[Sighting] = []
    with journal(builder, identity) as opened:
        for release in releases:
            for probe, needed in zip(probes, companions):
                name = f"{probe.bug.id} on {package} {release.version}"
                trial = opened.earlier.get(name)
                if trial is None or trial.result is Result.SKIPPED:
                    builder.progress(f"trying {name} ({len(sightings) + 1} of {len(releases) * len(probes)})")
                    trial = Bench(builder, opened).run(
                        probe, release, [beside.request(release, needed)], Purpose.SEARCH
                    )
                    opened.add(name, trial)
                builder.progress(f"  {name}: {trial.seen}")
                sightings.append(Sighting(probe.bug.id, trial, _affected(probe.bug, trial)))
    return History(package, tuple(sightings))


def _affected(bug: Bug, trial: Trial) -> bool | None:
    if not trial.packages:
        return None
    known = {field.name for field in dataclasses.fields(Environment)}
    versions = {name.replace("-", "_"): version for name, version in {"torch": "", **trial.packages}.items()}
    return bug.affects(Environment(**{name: versions[name] for name in known & versions.keys()}))
