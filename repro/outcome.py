"""What a run showed: the data that the launcher, parity, the catalogue and the reports pass around."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Mapping

from .cell import Cell, Word


class Verdict(Word):
    MATCH = "match"
    MISMATCH = "mismatch"
    CRASH = "crash"
    HANG = "hang"
    INCONCLUSIVE = "inconclusive"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Environment:
    """The stack that the ranks ran on. A package that is not installed is ``None``."""

    torch: str
    lightning: str | None = None
    pytorch_lightning: str | None = None
    transformers: str | None = None
    accelerate: str | None = None
    python: str = ""
    backend: str = "gloo"
    device: str = "cpu"

    def version(self, package: str) -> str | None:
        return getattr(self, package.replace("-", "_"), None)

    def differences(self, other: Environment) -> str:
        """Such as ``torch 2.0.1 and 2.13.0``, or the empty string."""
        pairs = zip(vars(self).items(), vars(other).values())
        return "; ".join(f"{name} {a or 'absent'} and {b or 'absent'}" for (name, a), b in pairs if a != b)


# What a rank sees when another rank has failed: the consequence, never the cause.
PEER_LOST = re.compile(
    r"Connection (closed|reset) by peer|Socket closed|Broken pipe.*gloo|gloo.*Broken pipe"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
)


class Ending(Word):
    """How a rank ended, when it did not return."""

    RAISED = "raised"
    DIED = "died"  # by a signal, or by an exit without a result
    STUCK = "stuck"  # the cause of a hang
    WAITING = "waiting"  # still running when another rank's failure ended the job


@dataclass(frozen=True)
class Failure:
    """One rank's end. ``traceback`` is its stack where it raised nothing."""

    rank: int
    ending: Ending
    type: str
    message: str
    traceback: str = ""

    @property
    def text(self) -> str:
        return f"{self.type}: {self.message}"


class Comparison(Word):
    RANK_GRADIENTS = "rank_gradients"
    RANK_WEIGHTS = "rank_weights"
    REPLAY = "replay"
    LARGE_BATCH = "large_batch"
    UPDATE = "update"


@dataclass(frozen=True)
class Measure:
    """One comparison at one optimizer step, counted from 1. ``parameters`` are those over the bound, worst first."""

    comparison: Comparison
    step: int
    error: float
    bound: float
    parameters: tuple[str, ...] = ()
    detail: str = ""

    @property
    def holds(self) -> bool:
        return self.error <= self.bound


@dataclass(frozen=True)
class Attempt:
    """One run on real ranks, judged. The rank to blame is the first of ``failures``.

    ``max_error`` is the worst gradient error between ranks or against the replay.
    """

    verdict: Verdict
    reason: str = ""
    max_error: float | None = None
    measures: tuple[Measure, ...] = ()
    failures: tuple[Failure, ...] = ()
    evidence: Mapping[str, object] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    seconds: float = 0.0


@dataclass(frozen=True)
class Prediction:
    """What the catalogue expects of a cell, before it runs."""

    verdict: Verdict
    bug: str | None = None
    reason: str = ""


@dataclass(frozen=True)
class Fixed:
    fixes: tuple[str, ...]
    attempt: Attempt


@dataclass(frozen=True)
class Outcome:
    """A cell's whole result. ``bug`` explains what was seen; ``surprise`` says how that differs from the prediction."""

    cell: Cell
    prediction: Prediction
    attempt: Attempt
    backend: str
    device: str
    bug: str | None = None
    fixed: Fixed | None = None
    surprise: str = ""

    @property
    def as_expected(self) -> bool:
        return not self.surprise

    @property
    def final(self) -> Attempt:
        return self.fixed.attempt if self.fixed else self.attempt


@dataclass(frozen=True)
class Shard:
    """Part ``index`` of ``count``, from 1. ``selection`` is a digest of the cells of all parts."""

    index: int
    count: int
    selection: str


@dataclass(frozen=True)
class Results:
    """A results file. ``planned`` exceeds the number of outcomes when the run was interrupted.

    ``arguments`` are the flags of ``ddp-repro matrix`` that chose the file, suite, backend and stack.
    """

    environment: Environment
    suite: str
    outcomes: tuple[Outcome, ...]
    planned: int
    arguments: tuple[str, ...] = ()
    shard: Shard | None = None
    seconds: float = 0.0

    @property
    def complete(self) -> bool:
        return len(self.outcomes) >= self.planned
