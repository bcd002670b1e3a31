"""The search for the release that changed a behaviour. It would rather give no boundary than a false one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from ..errors import BadInput, CannotRun
from . import narrowing, pythons
from .bench import Bench, Beside
from .environments import Builder
from .index import Release
from .journal import journal
from .probes import Probe
from .resolve import Plan, Request
from .trial import Answer, Conclusion, Purpose, Result, Trial
from .uv_tool import Uninstallable


@dataclass(frozen=True)
class Question:
    """``others`` are installed beside every release. So are ``companions``, which the probe needs."""

    package: str
    good: str
    bad: str
    probe: Probe
    confirmations: int
    others: tuple[str, ...] = ()
    companions: tuple[str, ...] = ()


def bisect(question: Question, builder: Builder) -> Answer:
    good, bad = (builder.index.release(question.package, version) for version in (question.good, question.bad))
    if good.version == bad.version:
        raise BadInput(f"--good and --bad are both {good.version}. Give two different releases.")
    beside = Beside.checked(good.package, question.others, builder.index)
    with journal(builder, [sorted((good.pin, bad.pin)), question.probe.identity, question.others]) as opened:
        return _Search(question, Bench(builder, opened), good, bad, beside).answer()


class _Search:
    def __init__(self, question: Question, bench: Bench, good: Release, bad: Release, beside: Beside) -> None:
        self.question = question
        self.bench = bench
        self.progress = bench.builder.progress
        self.beside = beside
        self.older, self.newer = sorted((good, bad), key=lambda release: release.version)
        inside = [
            release
            for release in bench.builder.index.releases(good.package)
            if self.older.version < release.version < self.newer.version and not release.version.is_prerelease
        ]
        self.yanked = [release.version for release in inside if release.yanked]
        candidates = [release for release in inside if not release.yanked]
        self.row = [good, *(candidates if good is self.older else reversed(candidates)), bad]
        self.trials: dict[int, Trial] = {}
        self.tried: list[Trial] = []

    def answer(self) -> Answer:
        last = len(self.row) - 1
        self.progress(
            f"{self.older.package}: {len(self.row)} releases from {self.older.version} to {self.newer.version}"
        )
        if self.bench.journal.earlier:
            self.progress("resuming an interrupted search")
        for end, flag in ((last, "--bad"), (0, "--good")):
            if self._try(end, f"checking the {flag} end").result is Result.SKIPPED:
                raise self._untestable(end, flag)
        good, bad = self.trials[0].result, self.trials[last].result
        if bad is Result.UNSUPPORTED and good is not Result.BAD:
            raise self._untestable(last, "--bad")
        if bad is not Result.BAD:
            return self._conclude(Conclusion.SWAPPED if good is Result.BAD else Conclusion.NO_BAD_RELEASE, 0, last)
        if good is Result.BAD:
            return self._conclude(Conclusion.NO_GOOD_RELEASE, 0, last)
        while (place := narrowing.following(self._results(), self._doubtful())) is not None:
            steps = narrowing.steps_left(self._results(), self._doubtful())
            self._try(place, f"about {steps} {'step' if steps == 1 else 'steps'} left")
        return self._verify(*narrowing.bounds(self._results()))

    def _untestable(self, end: int, flag: str) -> CannotRun:
        trial = self.trials[end]
        return CannotRun(
            f"cannot test the {flag} end, {self.row[end].pin}: {trial.seen.detail.rstrip('.')}.\n"
            f"A search needs both ends: mend that, or give another release as {flag}. The log is {trial.log}"
        )

    def _verify(self, good: int, bad: int) -> Answer:
        """A wrong result anywhere in the search ends up on the boundary, so only those two are run again."""
        for place in (good, bad):
            first = self.trials[place]
            for count in range(1, self.question.confirmations + 1):
                note = f"confirming, {count} of {self.question.confirmations}"
                again = self._run(place, [self._like(place, first)], Purpose.CONFIRMATION, note)
                if again.result is not first.result:
                    return self._conclude(Conclusion.FLAKY, good, bad)
        conclusion = {
            Result.GOOD: Conclusion.BOUNDARY if bad - good == 1 else Conclusion.RANGE,
            Result.CHANGED: Conclusion.FAILURE_CHANGED,
            Result.UNSUPPORTED: Conclusion.NO_GOOD_RELEASE,
        }[self.trials[good].result]
        answer = self._conclude(conclusion, good, bad)
        return self._control(answer, good, bad) if conclusion.answered and answer.differences else answer

    def _control(self, answer: Answer, good: int, bad: int) -> Answer:
        """Did the release make the difference, or what came with it? Run one among the other's packages."""
        older, newer = sorted((good, bad), key=lambda place: self.row[place].version)
        demanded = False  # whether the newer release itself asks for all that differs
        for place, neighbour in ((newer, older), (older, newer)):
            own, other = self.trials[place], self.trials[neighbour]
            request = self._like(place, other)
            try:
                plan = self.bench.builder.plan(request)
            except Uninstallable:
                continue
            if (str(plan.python.version), plan.packages) == (own.python, own.packages):
                demanded = True
                continue
            control = self._run(place, [request], Purpose.CONTROL, f"among the packages of {other.version}")
            answer = dataclasses.replace(answer, tried=tuple(self.tried))
            if control.result is other.result:
                conclusion = answer.conclusion if demanded else Conclusion.OTHER_PACKAGES
                return dataclasses.replace(answer, conclusion=conclusion, control=control)
            if control.result is own.result:
                break
        return answer

    def _conclude(self, conclusion: Conclusion, good: int, bad: int) -> Answer:
        low, high = sorted((self.row[good].version, self.row[bad].version))
        between = tuple(str(release.version) for release in self.row[good + 1 : bad])
        yanked = tuple(str(version) for version in self.yanked if low < version < high)
        sides = (self.trials[good], self.trials[bad])
        return Answer(self.older.package, conclusion, *sides, tuple(self.tried), between, yanked)

    def _results(self) -> Mapping[int, Result]:
        return {place: trial.result for place, trial in self.trials.items()}

    def _doubtful(self) -> list[int]:
        """The releases that fail in a third way, like neither end. Bad ones may lie behind them."""
        known = (Result.CHANGED, self.trials[0].seen.error, self.trials[0].seen.mishap)
        return [
            place
            for place, trial in self.trials.items()
            if trial.result is Result.CHANGED and (self.trials[0].result, trial.seen.error, trial.seen.mishap) != known
        ]

    def _try(self, place: int, note: str) -> Trial:
        name = str(self.row[place].version)
        trial = self.bench.journal.earlier.get(name)
        # The user may since have installed the Python, or mended the script, whose lack caused a skip.
        if trial and (trial.result is not Result.SKIPPED or (trial.python and 0 < place < len(self.row) - 1)):
            trial = self._note(place, trial, " (from before the interruption)")
        else:
            trial = self._run(place, self._requests(place), Purpose.SEARCH, note)
        self.trials[place] = trial
        return trial

    def _run(self, place: int, requests: Iterable[Request], purpose: Purpose, note: str) -> Trial:
        self.progress(f"trying {self.older.package} {self.row[place].version} ({note})")
        trial = self.bench.run(self.question.probe, self.row[place], requests, purpose)
        if purpose is Purpose.SEARCH:
            self.bench.journal.add(trial.version, trial)
        return self._note(place, trial)

    def _note(self, place: int, trial: Trial, suffix: str = "") -> Trial:
        bad_end = self.trials.get(len(self.row) - 1)
        if trial.result is Result.BAD and bad_end and trial.seen.mishap not in (None, bad_end.seen.mishap):
            # The bad end does not fail like this. The release may only be slow, or lack a dependency.
            trial = dataclasses.replace(trial, seen=dataclasses.replace(trial.seen, result=Result.CHANGED))
        self.tried.append(trial)
        self.progress(f"  {self.older.package} {trial.version}{suffix}: {trial.seen}")
        return trial

    def _request(self, release: Release) -> Request:
        return self.beside.request(release, self.question.companions)

    def _like(self, place: int, trial: Trial) -> Request:
        """The release at ``place``, with the Python and the other packages of ``trial``."""
        request = self._request(self.row[place])
        date = max(request.as_of, trial.date) if request.as_of and trial.date else None
        return dataclasses.replace(request, python=trial.python, held=trial.packages, as_of=date)

    @functools.cached_property
    def _baseline(self) -> Plan | None:
        """The older end as of its date, if possible on a Python that can serve the whole search."""
        prefer = tuple(python.name for python in pythons.installed() if _suits(python, self.newer))
        with contextlib.suppress(Uninstallable):
            return self.bench.builder.plan(dataclasses.replace(self._request(self.older), prefer=prefer))
        return None

    def _requests(self, place: int) -> Iterator[Request]:
        """First with all else held as at the older end. If that does not install or import, as of its own date."""
        request = self._request(self.row[place])
        if self._baseline and _suits(self._baseline.python, self.row[place]):
            python = self._baseline.python.name
            yield dataclasses.replace(request, python=python, held=self._baseline.packages)
            request = dataclasses.replace(request, prefer=(python,))
        yield request


def _suits(python: pythons.Python, release: Release) -> bool:
    """Whether it runs the release, and without a build from source that another Python would spare us."""
    return python.has_wheel(release) or (python.supports(release) and not any(file.tags for file in release.files))
