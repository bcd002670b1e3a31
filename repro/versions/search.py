"""What a search through releases and one through commits share. Each would rather give no boundary than a false one."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from ..core.errors import CannotRun
from ..core.projection import Drift, NotCompared, Projection, compare_projections
from ..core.text import some
from . import narrowing
from .cache import Progress
from .journal import Journal
from .probes import Probe
from .trial import DRIFT, Answer, Conclusion, ProbeResult, Result, Trial

_NO_NUMBERS = NotCompared("none of its gradients could be kept")


@dataclass(frozen=True)
class Question:
    """``others`` are installed beside every release. So are ``companions``, which the probe needs.

    ``keep`` are packages of the user's own, which are used as they are.
    """

    package: str
    good: str
    bad: str
    probe: Probe
    confirmations: int
    others: tuple[str, ...] = ()
    companions: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()


class Search(ABC):
    """``row`` runs from the good end to the bad one, and names versions or commits."""

    def __init__(self, question: Question, row: list[str], journal: Journal, progress: Progress) -> None:
        self.question, self.row, self.journal, self.progress = question, row, journal, progress
        self.good_end, self.bad_end = row[0], row[-1]
        self.trials: dict[str, Trial] = {}
        self.tried: list[Trial] = []
        self._good_gradients: Projection | None = None

    @abstractmethod
    def first_run(self, name: str) -> Trial: ...

    @abstractmethod
    def run_again(self, first: Trial) -> Trial: ...

    @abstractmethod
    def conclude(self, conclusion: Conclusion, good: str, bad: str) -> Answer: ...

    @abstractmethod
    def untestable(self, trial: Trial, flag: str) -> CannotRun: ...

    def refusal(self) -> Answer | None:
        """Tries both ends. The answer, if they leave nothing to search for."""
        if self.journal.earlier:
            self.progress("resuming an interrupted search")
        for end, flag in ((self.bad_end, "--bad"), (self.good_end, "--good")):
            if self.try_once(end, f"checking the {flag} end").result is Result.SKIPPED:
                raise self.untestable(self.trials[end], flag)
        self._compare_the_ends()
        good, bad = self.trials[self.good_end].result, self.trials[self.bad_end].result
        if bad is Result.UNSUPPORTED and good is not Result.BAD:
            raise self.untestable(self.trials[self.bad_end], "--bad")
        if bad is not Result.BAD:
            conclusion = Conclusion.SWAPPED if good is Result.BAD else Conclusion.NO_BAD_RELEASE
            return self.conclude(conclusion, self.good_end, self.bad_end)
        return self.conclude(Conclusion.NO_GOOD_RELEASE, self.good_end, self.bad_end) if good is Result.BAD else None

    def _compare_the_ends(self) -> None:
        """Where a cell matches on both, the search is for where its gradients moved."""
        good, bad = self.trials[self.good_end], self.trials[self.bad_end]
        if not (good.seen.projection and bad.seen.projection):
            return
        if isinstance(found := compare_projections(good.seen.projection, bad.seen.projection), NotCompared):
            raise CannotRun(f"both ends match one device, and their gradients cannot be compared: {found.reason}.")
        self._good_gradients = good.seen.projection
        self.progress(
            "both ends match one device, so a bad one is now one whose gradients differ from the --good end's"
        )
        self.tried.remove(bad)
        self.trials[self.bad_end] = self.note(self.trials.pop(self.bad_end))

    def _by_its_gradients(self, seen: ProbeResult) -> ProbeResult:
        if not (self._good_gradients and seen.result is Result.GOOD):
            return seen
        found = compare_projections(self._good_gradients, seen.projection) if seen.projection else _NO_NUMBERS
        if isinstance(found, Drift):
            return ProbeResult(Result.BAD, f"the gradients drifted in {some(found.parameters)}: {found}", symptom=DRIFT)
        if isinstance(found, NotCompared):
            return ProbeResult(Result.SKIPPED, f"it cannot be compared with the --good end: {found.reason}")
        return ProbeResult(Result.GOOD, "match, with the gradients of the --good end")

    def narrow(self) -> tuple[str, str]:
        """The nearest good and bad ones in the row."""
        while (place := narrowing.following(self._results(), self._doubtful())) is not None:
            steps = narrowing.steps_left(self._results(), self._doubtful())
            self.try_once(self.row[place], f"about {steps} {'step' if steps == 1 else 'steps'} left")
        good, bad = narrowing.bounds(self._results())
        return self.row[good], self.row[bad]

    def confirm(self, good: str, bad: str) -> Answer:
        """A wrong result anywhere in the search ends up on the boundary, so only those two are run again."""
        for first in (self.trials[good], self.trials[bad]):
            for count in range(1, self.question.confirmations + 1):
                self.announce(first.version, f"confirming, {count} of {self.question.confirmations}")
                if self.note(self.run_again(first)).result is not first.result:
                    return self.conclude(Conclusion.FLAKY, good, bad)
        if self.trials[good].result is Result.UNSUPPORTED:
            return self.conclude(Conclusion.NO_GOOD_RELEASE, good, bad)
        if self.trials[good].result is Result.CHANGED:
            return self.conclude(Conclusion.FAILURE_CHANGED, good, bad)
        answer = self.conclude(Conclusion.BOUNDARY, good, bad)
        return dataclasses.replace(answer, conclusion=Conclusion.RANGE) if answer.between else answer

    def try_once(self, name: str, why: str) -> Trial:
        if name in self.trials:
            return self.trials[name]
        trial, is_end = self.journal.earlier.get(name), name in (self.good_end, self.bad_end)
        # The user may since have installed the Python, or mended the script, whose lack caused a skip.
        if trial and (trial.result is not Result.SKIPPED or (trial.python and not is_end)):
            self.trials[name] = self.note(trial, " (from before the interruption)")
        else:
            self.announce(name, why)
            trial = self.first_run(name)
            self.journal.add(name, trial)
            self.trials[name] = self.note(trial)
        return self.trials[name]

    def announce(self, name: str, why: str) -> None:
        self.progress(f"trying {self.question.package} {name} ({why})")

    def note(self, trial: Trial, suffix: str = "") -> Trial:
        trial = dataclasses.replace(trial, seen=self._by_its_gradients(trial.seen))
        bad_end = self.trials.get(self.bad_end)
        if trial.result is Result.BAD and bad_end and not trial.seen.fails_like(bad_end.seen):
            trial = dataclasses.replace(trial, seen=dataclasses.replace(trial.seen, result=Result.CHANGED))
        self.tried.append(trial)
        self.progress(f"  {self.question.package} {trial.name}{suffix}: {trial.seen}")
        return trial

    def fails_in_a_third_way(self, trial: Trial) -> bool:
        """Like neither end. The failure that is looked for may lie behind it."""
        good, seen = self.trials[self.good_end].seen, trial.seen
        fails_alike = (seen.error, seen.mishap, seen.symptom) == (good.error, good.mishap, good.symptom)
        return seen.result is Result.CHANGED and not (good.result is Result.CHANGED and fails_alike)

    def _placed(self) -> Mapping[int, Trial]:
        return {place: self.trials[name] for place, name in enumerate(self.row) if name in self.trials}

    def _results(self) -> Mapping[int, Result]:
        return {place: trial.result for place, trial in self._placed().items()}

    def _doubtful(self) -> list[int]:
        return [place for place, trial in self._placed().items() if self.fails_in_a_third_way(trial)]
