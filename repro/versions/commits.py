"""The search for the commit that changed a behaviour.

It narrows along one line of history, and then follows any merge that brought the change in. So both commits of an
answer were run: nothing is assumed of a commit from its ancestors or descendants.
"""

from __future__ import annotations

import contextlib
import dataclasses
import platform
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from ..core.errors import BadInput, CannotRun
from .build_environment import BuildEnvironment, module_of
from .cache import Progress
from .environments import Builder
from .journal import Journal, journal
from .probe_runner import ExtraPackages
from .repository import Repository
from .resolve import Request
from .search import Question, Search
from .trial import Answer, Conclusion, Purpose, Result, Trial, short


def bisect_commits(question: Question, path: Path, build: str | None, builder: Builder) -> Answer:
    repository = Repository.checked(path)
    good, bad = repository.commit(question.good, "--good"), repository.commit(question.bad, "--bad")
    if good == bad:
        raise BadInput(f"--good and --bad are both {good}. Give two different commits.")
    if not repository.fork(good, bad):
        raise BadInput("--good and --bad share no history. If the clone is shallow, run: git fetch --unshallow")
    question = dataclasses.replace(question, good=good, bad=bad)
    module = module_of(question.package, repository, bad, built=bool(build))
    identity = [str(repository.path), module, good, bad, build, question.probe.identity, question.others]
    with journal(builder, identity) as opened, _extra_sites(question, builder) as sites:
        build_environment = BuildEnvironment(opened.folder / "build", repository, module, build)
        with build_environment.opened(sites):
            return _CommitSearch(question, repository, build_environment, opened, builder.progress).answer()


@contextlib.contextmanager
def _extra_sites(question: Question, builder: Builder) -> Iterator[list[Path]]:
    """The packages of ``--with``."""
    if not question.others:
        yield []
        return
    extras = ExtraPackages.checked(canonicalize_name(question.package), question.others, builder.index, question.keep)
    request = Request(question.others, platform.python_version(), extras.date, kept=extras.kept)
    with builder.built(builder.plan(request)) as stack:
        yield list(stack.folder.glob("lib/python*/site-packages"))


class _CommitSearch(Search):
    def __init__(
        self,
        question: Question,
        repository: Repository,
        build_environment: BuildEnvironment,
        journal: Journal,
        progress: Progress,
    ) -> None:
        super().__init__(question, [question.good, question.bad], journal, progress)
        self.repository, self.build_environment = repository, build_environment
        self.broke = repository.fork(question.good, question.bad) != question.bad

    def answer(self) -> Answer:
        if refusal := self.refusal():
            return refusal
        stretch: tuple[str, str] | None = self._first_stretch()
        while stretch:
            line = self.repository.line(*stretch)
            self.progress(f"{self.question.package}: {len(line)} commits from {short(line[0])} to {short(line[-1])}")
            self.row = line if self.broke else line[::-1]
            good, bad = self.narrow()
            older, newer = (good, bad) if self.broke else (bad, good)
            stretch = self._merged_stretch(line[line.index(older) : line.index(newer) + 1])
        return self.confirm(good, bad)

    def _first_stretch(self) -> tuple[str, str]:
        """Ends on two branches, such as a release's tag and main, differ by a change after their fork."""
        fork = self.repository.fork(self.good_end, self.bad_end)
        assert fork
        trial = self.try_once(fork, "checking where the ends fork")
        if not self._is_clear(trial):
            raise CannotRun(
                f"the ends are on two branches, and their fork {trial.name} is neither good nor bad: {trial.seen}.\n"
                f"Give two commits of one branch. The log is {trial.log}"
            )
        self.broke = trial.result is not Result.BAD
        return fork, self.bad_end if self.broke else self.good_end

    def _merged_stretch(self, line: list[str]) -> tuple[str, str] | None:
        """A part of a merged branch that holds the change, which lies between the ends of ``line``."""
        for merged in self._merged_into(line):
            if not self._shows(merged, changed=True):
                continue
            fork = self.repository.fork(line[0], merged)
            for start in filter(None, [fork, self.good_end if self.broke else self.bad_end]):
                if self.repository.fork(start, merged) == start and self._shows(start, changed=False):
                    return start, merged
        return None

    def _merged_into(self, line: list[str]) -> Iterator[str]:
        for commit in line[1:]:
            for parent in self.repository.parents(commit):
                if parent not in line and self.repository.fork(parent, line[0]) != parent:
                    yield parent

    def _shows(self, commit: str, changed: bool) -> bool:
        """Whether it behaves as the commits after the change do, or as those before."""
        trial = self.try_once(commit, "checking a merged branch")
        return self._is_clear(trial) and self._has_changed(trial) == changed

    def _has_changed(self, trial: Trial) -> bool:
        return (trial.result is Result.BAD) == self.broke

    def _is_clear(self, trial: Trial) -> bool:
        lacks_a_feature = trial.result is Result.UNSUPPORTED and trial.version != self.good_end
        return not (trial.result is Result.SKIPPED or lacks_a_feature or self.fails_in_a_third_way(trial))

    def announce(self, name: str, why: str) -> None:
        super().announce(short(name), why)

    def first_run(self, name: str) -> Trial:
        return self._run(name, Purpose.SEARCH)

    def run_again(self, first: Trial) -> Trial:
        return self._run(first.version, Purpose.CONFIRMATION)

    def _run(self, commit: str, purpose: Purpose) -> Trial:
        stack, log = self.build_environment.stack, self.journal.new_log(short(commit))
        seen = self.build_environment.prepare(commit, log) or self.question.probe.run(stack, self.question.package, log)
        date, subject = self.repository.describe(commit)
        return Trial(commit, date, purpose, seen, log, stack.python, subject=subject)

    def untestable(self, trial: Trial, flag: str) -> CannotRun:
        return CannotRun(
            f"cannot test the {flag} end, {trial.name}: {trial.seen.detail.rstrip('.')}.\n"
            f"A search needs both ends: mend that, or give another commit as {flag}. Only committed files are there, "
            f"so a package that needs compiling needs --build. The log is {trial.log}"
        )

    def conclude(self, conclusion: Conclusion, good: str, bad: str) -> Answer:
        """Between them lies all that the newer one adds, less what a commit from before the change has too."""
        newer, unchanged = bad if self.broke else good, [good if self.broke else bad]
        between: tuple[str, ...] = ()
        if conclusion.answered:
            for commit, trial in self.trials.items():
                is_earlier = self.repository.fork(commit, newer) == commit
                if is_earlier and self._is_clear(trial) and not self._has_changed(trial):
                    unchanged.append(commit)
            between = tuple(self.repository.added(newer, unchanged)[:-1])
        sides = self.trials[good], self.trials[bad]
        return Answer(self.question.package, conclusion, *sides, self.broke, tuple(self.tried), between)
