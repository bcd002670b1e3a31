"""The search for the release that changed a behaviour."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

from packaging.version import Version

from ..core.errors import BadInput, CannotRun
from . import pythons
from .environments import Builder
from .index import Release
from .journal import journal
from .probe_runner import ExtraPackages, ProbeRunner
from .resolution import Plan
from .resolve import Request
from .search import Question, Search
from .trial import Answer, Conclusion, Purpose, Trial
from .uv_tool import Uninstallable


def bisect(question: Question, builder: Builder) -> Answer:
    good, bad = _ends(question, builder)
    extras = ExtraPackages.checked(good.package, question.others, builder.index, question.keep)
    with journal(builder, [sorted((good.pin, bad.pin)), question.probe.identity, extras.identity]) as opened:
        return _ReleaseSearch(question, ProbeRunner(builder, opened), good, bad, extras).answer()


def _ends(question: Question, builder: Builder) -> tuple[Release, Release]:
    good = builder.index.release(question.package, question.good)
    bad = builder.index.release(question.package, question.bad)
    if good.version == bad.version and Version(question.good) != Version(question.bad):
        raise BadInput(
            f"--good and --bad are two builds of {good.version}, and builds have no order to search in. "
            "Give two different releases, or search commits with --repo PATH."
        )
    if good.version == bad.version:
        raise BadInput(f"--good and --bad are both {good.version}. Give two different releases.")
    for end, asked in ((good, question.good), (bad, question.bad)):
        if Version(asked).local and not end.build:
            builder.progress(f"the index has no {end.package} {asked}, so its own build of {end.version} is used")
    # A build that both releases have is a kind, such as +cpu. One that only its own has is a name, such as +g1a2b3c.
    kinds = {end.build for end in (good, bad) if end.build} & good.builds & bad.builds
    if kinds and good.build and bad.build and good.build != bad.build:
        raise BadInput(
            f"--good is a +{good.build} build and --bad a +{bad.build} one, so a release could be blamed for that. "
            f"Give +{min(filter(None, kinds))} for both."
        )
    for kind in kinds:
        good, bad = dataclasses.replace(good, build=kind), dataclasses.replace(bad, build=kind)
    return good, bad


class _ReleaseSearch(Search):
    def __init__(
        self, question: Question, runner: ProbeRunner, good: Release, bad: Release, extras: ExtraPackages
    ) -> None:
        self.runner, self.extras = runner, extras
        self.older, self.newer = sorted((good, bad), key=lambda release: release.version)
        self.releases = {}  # all from one end to the other, the oldest first
        kind = good.build if good.build == bad.build else None  # a release that lacks it is skipped
        for release in runner.builder.index.releases(good.package):
            if self.older.version <= release.version <= self.newer.version:
                self.releases[str(release.version)] = dataclasses.replace(release, build=kind)
        self.releases |= {str(good.version): good, str(bad.version): bad}
        row = [name for name, release in self.releases.items() if self._is_candidate(release)]
        super().__init__(question, row if good is self.older else row[::-1], runner.journal, runner.builder.progress)

    def _is_candidate(self, release: Release) -> bool:
        if release.version in (self.older.version, self.newer.version):
            return True
        among_prereleases = self.older.version.is_prerelease or self.newer.version.is_prerelease
        return not release.yanked and (among_prereleases or not release.version.is_prerelease)

    def answer(self) -> Answer:
        self.progress(
            f"{self.older.package}: {len(self.row)} releases from {self.older.version} to {self.newer.version}"
        )
        answer = self.refusal() or self.confirm(*self.narrow())
        return self._control(answer) if answer.conclusion.answered and answer.differences else answer

    def first_run(self, name: str) -> Trial:
        release = self.releases[name]
        return self.runner.run(self.question.probe, release, self._requests(release), Purpose.SEARCH)

    def run_again(self, first: Trial) -> Trial:
        release = self.releases[first.version]
        return self.runner.run(self.question.probe, release, [self._like(release, first)], Purpose.CONFIRMATION)

    def untestable(self, trial: Trial, flag: str) -> CannotRun:
        return CannotRun(
            f"cannot test the {flag} end, {self.releases[trial.version].pin}: {trial.seen.detail.rstrip('.')}.\n"
            f"A search needs both ends: mend that, or give another release as {flag}. The log is {trial.log}"
        )

    def conclude(self, conclusion: Conclusion, good: str, bad: str) -> Answer:
        names = list(self.releases)
        low, high = sorted((names.index(good), names.index(bad)))
        between, yanked, prereleases = [], [], []
        for name in names[low + 1 : high]:
            if name in self.row:
                between.append(name)
            elif self.releases[name].yanked:
                yanked.append(name)
            else:
                prereleases.append(name)
        sides, broke = (self.trials[good], self.trials[bad]), names[high] == bad
        untried = tuple(between), tuple(yanked), tuple(prereleases)
        return Answer(self.older.package, conclusion, *sides, broke, tuple(self.tried), *untried)

    def _control(self, answer: Answer) -> Answer:
        """Did the release make the difference, or what came with it? Run one among the other's packages."""
        older, newer = answer.in_order
        demanded = False  # whether the newer release itself asks for all that differs
        for own, other in ((newer, older), (older, newer)):
            release = self.releases[own.version]
            request = self._like(release, other)
            try:
                plan = self.runner.builder.plan(request)
            except Uninstallable:
                continue
            if (str(plan.python.version), plan.packages) == (own.python, own.packages):
                demanded = True
                continue
            self.announce(own.version, f"among the packages of {other.version}")
            control = self.note(self.runner.run(self.question.probe, release, [request], Purpose.CONTROL))
            answer = dataclasses.replace(answer, tried=tuple(self.tried))
            if control.result is other.result:
                conclusion = answer.conclusion if demanded else Conclusion.OTHER_PACKAGES
                return dataclasses.replace(answer, conclusion=conclusion, control=control)
            if control.result is own.result:
                break
        return answer

    def _request(self, release: Release) -> Request:
        return self.extras.request(release, self.question.companions)

    def _like(self, release: Release, trial: Trial) -> Request:
        """``release``, with the Python and the other packages of ``trial``."""
        request = self._request(release)
        date = max(request.as_of, trial.date) if request.as_of and trial.date else None
        return dataclasses.replace(request, python=trial.python, held=trial.packages, as_of=date)

    @functools.cached_property
    def _baseline(self) -> Plan | None:
        """The older end as of its date, if possible on a Python that can serve the whole search."""
        prefer = tuple(python.name for python in pythons.installed() if _suits(python, self.newer))
        with contextlib.suppress(Uninstallable):
            return self.runner.builder.plan(dataclasses.replace(self._request(self.older), prefer=prefer))
        return None

    def _requests(self, release: Release) -> Iterator[Request]:
        """First with all else held as at the older end. If that does not install or import, as of its own date."""
        request = self._request(release)
        if self._baseline and _suits(self._baseline.python, release):
            python = self._baseline.python.name
            yield dataclasses.replace(request, python=python, held=self._baseline.packages)
            request = dataclasses.replace(request, prefer=(python,))
        yield request


def _suits(python: pythons.Python, release: Release) -> bool:
    """Whether it runs the release, and without a build from source that another Python would spare us."""
    return python.has_wheel(release) or (python.supports(release) and not release.has_wheels)
