"""What a run showed: the data that the launcher, parity, the catalogue and the reports pass around."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Mapping

from .axes import StringEnum
from .cell import Cell
from .projection import Projection


class Verdict(StringEnum):
    MATCH = "match"
    MISMATCH = "mismatch"
    CRASH = "crash"
    HANG = "hang"
    INCONCLUSIVE = "inconclusive"
    UNSUPPORTED = "unsupported"


# The device of a run that does on a CPU what it can of what a GPU does differently.
REHEARSAL = "rehearsal on CPU"


@dataclass(frozen=True)
class Origin:
    """A package that is not a release as it was published.

    ``changed`` names some files that differ from ``commit``, or else from the installed release. With neither, there
    was nothing to compare with. ``digest`` tells one set of changes from another.
    """

    package: str
    commit: str | None = None
    changed: tuple[str, ...] = ()
    digest: str = ""

    def __str__(self) -> str:
        if not self.changed:
            return f"commit {self.commit[:12]}" if self.commit else f"local files {self.digest}"
        files = self.changed[0] + (" and more" if self.changed[1:] else "")
        patch = f"patched {self.digest}: {files}"
        return f"commit {self.commit[:12]}, {patch}" if self.commit else f"differs from the release, {patch}"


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
    origins: tuple[Origin, ...] = ()
    torchdata: str | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    def version(self, package: str) -> str | None:
        return getattr(self, package.replace("-", "_"), None)

    def described(self, package: str) -> str | None:
        """The version, with the commit or the patch if there is one."""
        for origin in self.origins:
            if origin.package == package.replace("_", "-"):
                return f"{self.version(package)} ({origin})"
        return self.version(package)

    def differences(self, other: Environment) -> str:
        """Such as ``torch 2.0.1 and 2.13.0``, or the empty string."""
        phrases = []
        # Only some cells need torchdata, and a file need not name it.
        left_out = ("origins",) if self.torchdata and other.torchdata else ("origins", "torchdata")
        for name in vars(self):
            if name not in left_out and self.described(name) != other.described(name):
                phrases.append(f"{name} {self.described(name) or 'absent'} and {other.described(name) or 'absent'}")
        return "; ".join(phrases)


# What a rank sees when another rank has failed: the consequence, never the cause.
PEER_LOST = re.compile(
    r"Connection (closed|reset) by peer|Socket closed|Broken pipe.*gloo|gloo.*Broken pipe"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
)


_CAUSED = "The above exception was the direct cause of the following exception"


class Ending(StringEnum):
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

    @property
    def cause(self) -> str:
        """The first error of a chain of ``raise ... from``, or the empty string. A pipeline wraps every error so."""
        first, chained, _ = self.traceback.partition(_CAUSED)
        error = re.search(r"^(?!Traceback)\S.*", first, re.MULTILINE | re.DOTALL)
        return error[0].strip() if chained and error else ""


class Comparison(StringEnum):
    RANK_GRADIENTS = "rank_gradients"
    RANK_WEIGHTS = "rank_weights"
    REPLAY = "replay"
    LARGE_BATCH = "large_batch"
    UPDATE = "update"
    UNBROKEN = "unbroken"  # a resumed run's gradients and weights against those of the run that saved
    SAMPLES = "samples"  # and its samples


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

    ``max_error`` is the worst gradient error between ranks or against the replay. ``projection`` is what
    ``compare`` knows of a cell's gradients.
    """

    verdict: Verdict
    reason: str = ""
    max_error: float | None = None
    measures: tuple[Measure, ...] = ()
    failures: tuple[Failure, ...] = ()
    evidence: Mapping[str, object] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    seconds: float = 0.0
    projection: Projection | None = None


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
    """A cell's whole result. ``bug`` explains what was seen; ``surprise`` says how that differs from the prediction.

    ``hidden`` are the bugs that the catalogue expects the cell to have behind that one.
    """

    cell: Cell
    prediction: Prediction
    attempt: Attempt
    backend: str
    device: str
    bug: str | None = None
    fixed: Fixed | None = None
    surprise: str = ""
    hidden: tuple[str, ...] = ()

    @property
    def bugs(self) -> list[str]:
        """The one that was seen comes first. In an early file, only the fixes tell of the others."""
        found = [self.bug, *self.hidden, *(self.fixed.fixes if self.fixed else ())]
        return list(dict.fromkeys(filter(None, found)))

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


class Expectation(StringEnum):
    CATALOGUE = "catalogue"  # each cell does what the catalogue predicts, and matches with its fixes
    MATCH = "match"  # each cell that can run matches, without fixes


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
    expect: Expectation = Expectation.CATALOGUE

    @property
    def complete(self) -> bool:
        return len(self.outcomes) >= self.planned
