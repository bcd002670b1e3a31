"""What bisection and history pass around: one run on one release, and the answer of a search."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from ..core.axes import StringEnum
from ..core.projection import Projection


def short(commit: str) -> str:
    """Twelve digits tell apart the commits of a repository as large as Linux's."""
    return commit[:12]


# The symptom of a run that matches one device, but with other gradients than the good end has.
DRIFT = "drift"


class Result(StringEnum):
    GOOD = "good"
    BAD = "bad"
    CHANGED = "changed"  # it failed, but not in the way that is looked for
    SKIPPED = "skipped"  # it will not install or import, or the command exited 125
    UNSUPPORTED = "unsupported"  # the release lacks a feature that the bug needs

    @property
    def words(self) -> str:
        return "the failure changed" if self is Result.CHANGED else self.value


class EnvironmentFault(StringEnum):
    """A failure that may be the environment's fault, and not the release's."""

    TIMEOUT = "timeout"
    MISSING_MODULE = "missing_module"  # a dependency is absent or does not import


class Purpose(StringEnum):
    SEARCH = "search"
    CONFIRMATION = "confirmation"
    CONTROL = "control"  # a boundary release among its neighbour's other packages


@dataclass(frozen=True)
class ProbeResult:
    """What a probe made of one environment. ``error`` is the type of the exception, if one was seen.

    ``symptom`` is given by a probe that tells kinds of failure apart, without knowing which is looked for.
    ``projection`` holds the gradients of a cell that matched.
    """

    result: Result
    detail: str = ""
    error: str = ""
    mishap: EnvironmentFault | None = None
    symptom: str = ""
    projection: Projection | None = None

    def fails_like(self, bad_end: ProbeResult) -> bool:
        """Unless the bad end has the same mishap, this one may only be slow, or lack a dependency."""
        return self.mishap in (None, bad_end.mishap) and self.symptom == bad_end.symptom

    def __str__(self) -> str:
        return f"{self.result.words} ({self.detail})" if self.detail else self.result.words


@dataclass(frozen=True)
class Trial:
    """``python`` and ``packages`` are empty if no environment could be built. ``kept`` are the user's own.

    For a commit, ``version`` is its full hash.
    """

    version: str
    date: datetime.date | None
    purpose: Purpose
    seen: ProbeResult
    log: Path
    python: str = ""
    packages: Mapping[str, str] = field(default_factory=dict)
    kept: Mapping[str, str] = field(default_factory=dict)
    subject: str | None = None  # of a commit

    @property
    def result(self) -> Result:
        return self.seen.result

    @property
    def name(self) -> str:
        """For people to read."""
        return self.version if self.subject is None else short(self.version)


class Conclusion(StringEnum):
    BOUNDARY = "boundary"
    RANGE = "range"
    FAILURE_CHANGED = "failure_changed"
    NO_GOOD_RELEASE = "no_good_release"
    NO_BAD_RELEASE = "no_bad_release"
    SWAPPED = "swapped"
    FLAKY = "flaky"
    OTHER_PACKAGES = "other_packages"

    @property
    def answered(self) -> bool:
        return self in (Conclusion.BOUNDARY, Conclusion.RANGE, Conclusion.FAILURE_CHANGED)


@dataclass(frozen=True)
class Difference:
    """A package, or ``python``, on the two sides. ``None`` means not installed."""

    package: str
    good: str | None
    bad: str | None


@dataclass(frozen=True)
class Answer:
    """``good`` and ``bad`` are where the search stopped, on each side. ``conclusion`` says what they prove.

    ``broke`` says that the bad one is the newer. ``between`` are the candidates between them, the oldest first.
    ``yanked`` and ``prereleases`` lie there too, and were no candidates.
    ``control`` is a control run whose result followed the other packages, and not the release.
    """

    package: str
    conclusion: Conclusion
    good: Trial
    bad: Trial
    broke: bool
    tried: tuple[Trial, ...]
    between: tuple[str, ...] = ()
    yanked: tuple[str, ...] = ()
    prereleases: tuple[str, ...] = ()
    control: Trial | None = None

    @property
    def in_order(self) -> tuple[Trial, Trial]:
        return (self.good, self.bad) if self.broke else (self.bad, self.good)

    @property
    def of_commits(self) -> bool:
        return self.good.subject is not None

    @property
    def passed_over(self) -> list[str]:
        return sorted((*self.yanked, *self.prereleases), key=Version)

    @property
    def differences(self) -> list[Difference]:
        if not (self.good.packages and self.bad.packages):
            return []
        good = {"python": self.good.python, **self.good.packages}
        bad = {"python": self.bad.python, **self.bad.packages}
        names = sorted((good.keys() | bad.keys()) - {self.package}, key=lambda name: (name != "python", name))
        differences = []
        for name in names:
            if good.get(name) != bad.get(name):
                differences.append(Difference(name, good.get(name), bad.get(name)))
        return differences


@dataclass(frozen=True)
class HistoryEntry:
    """One bug on one release. ``affected`` is what the catalogue says of that stack, if there was one."""

    bug: str
    trial: Trial
    affected: bool | None

    @property
    def surprising(self) -> bool:
        """A run that was skipped or unsupported says nothing, for or against."""
        if self.affected:
            return self.trial.result in (Result.GOOD, Result.CHANGED)
        return self.trial.result is Result.BAD


@dataclass(frozen=True)
class History:
    """``entries`` has every bug on every release, the oldest release first."""

    package: str
    entries: tuple[HistoryEntry, ...]
