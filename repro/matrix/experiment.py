"""One experiment: predict, train on ranks, repeat on one device, compare, and explain.

A cell of the matrix and a variant of a reproduction are its two kinds.
"""

from __future__ import annotations

import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.outcome import Attempt, Prediction, Verdict
from ..core.trace import Trace, read_trace
from ..launch import disk
from ..launch.launcher import Launch, Launcher


@dataclass(frozen=True)
class Observation:
    """``bug`` explains what was seen, and ``log`` is all that the processes printed."""

    prediction: Prediction
    attempt: Attempt
    bug: str | None = None
    log: str = ""


class Experiment(ABC):
    def __init__(self, launcher: Launcher, fixes: Sequence[str]) -> None:
        self.launcher, self.fixes = launcher, tuple(fixes)

    @abstractmethod
    def predict(self) -> Prediction:
        """``unsupported`` if this stack cannot express it."""

    @abstractmethod
    def train(self, folder: Path) -> Launch:
        """Each rank applies the fixes, and writes the trace ``rank<N>``."""

    @abstractmethod
    def repeat_on_one_device(self, ranks: Sequence[Trace], folder: Path) -> Launch | None:
        """Write the reference's traces. Returns the launch that failed, if one did."""

    @abstractmethod
    def compare(self, ranks: Sequence[Trace], folder: Path) -> Attempt: ...

    @abstractmethod
    def explain(self, attempt: Attempt) -> str | None: ...

    def run(self) -> Observation:
        prediction = self.predict()
        if prediction.verdict is Verdict.UNSUPPORTED:
            return Observation(prediction, Attempt(Verdict.UNSUPPORTED, prediction.reason))
        attempt, log = self.attempt()
        return Observation(prediction, attempt, self.explain(attempt), log)

    def attempt(self) -> tuple[Attempt, str]:
        """The verdict and the log, whatever the catalogue expects."""
        started = time.monotonic()
        with self.launcher.folder() as folder:
            attempt, log = self.judge(folder)
        disk.stop_if_a_rank_ran_out(attempt.failures)
        return dataclasses.replace(attempt, seconds=time.monotonic() - started), log

    def read(self, folder: Path, rank: int) -> Trace:
        return read_trace(folder, f"rank{rank}")

    def judge(self, folder: Path) -> tuple[Attempt, str]:
        trained = self.train(folder)
        if failed := trained.failed():
            first = failed.failures[0]
            return failed, trained.log + (first.traceback or first.text)
        ranks = [self.read(folder, report.rank) for report in trained.reports]
        if reference := self.repeat_on_one_device(ranks, folder):
            reason = f"the replay on one device failed: {reference.failures[0].text}"
            inconclusive = Attempt(Verdict.INCONCLUSIVE, reason, failures=reference.failures)
            return inconclusive, trained.log + reference.failures[0].traceback
        return self.compare(ranks, folder), trained.log
