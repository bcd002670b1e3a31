"""What a check found."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..catalogue import Bug
from ..core.axes import StringEnum
from ..core.outcome import Environment, Failure, Measure, Verdict


@dataclass(frozen=True)
class Finding:
    """One fault. ``bug`` is ``None`` for an error that the catalogue does not know.

    ``summary`` is what was seen, and ``detail`` what ``location`` does to cause it. ``fix`` is another bug whose fix
    applies. ``covers`` are the bugs under whose names a later finding would only repeat this one.

    ``advice`` replaces the catalogue's, where the run shows which of its cures this script needs. A ``warning``
    differs from one process in a way that is often accepted, and leaves the verdict alone.
    """

    bug: Bug | None
    summary: str
    detail: str = ""
    location: str | None = None
    step: int | None = None
    parameters: tuple[str, ...] = ()
    verdict: Verdict = Verdict.MISMATCH
    ranks: tuple[str, ...] = ()
    fix: Bug | None = None
    covers: tuple[Bug, ...] = ()
    advice: str = ""
    warning: bool = False

    @property
    def id(self) -> str | None:
        return self.bug.id if self.bug else None


class Doubt(StringEnum):
    """The kinds of gap. Users name them in ``--allow``, so a value never changes."""

    NOT_WATCHED = "not-watched"
    NOTHING_COMPARED = "nothing-compared"
    RANKS_ELSEWHERE = "ranks-elsewhere"
    ENDED_EARLY = "ended-early"
    CONNECTION_REFUSED = "connection-refused"
    UNKNOWN_STRATEGY = "unknown-strategy"
    LOCAL_SGD = "local-sgd"
    HOOK_LEAVES_RANKS_APART = "hook-leaves-ranks-apart"
    GRADIENTS_SET_BY_HAND = "gradients-set-by-hand"
    GRADIENTS_CHANGED = "gradients-changed"
    RANK_LOCAL_LOSS_WEIGHT = "rank-local-loss-weight"
    LOSS_UNREADABLE = "loss-unreadable"
    RECOMPUTATION_UNPROVEN = "recomputation-unproven"
    COMPILE_UNPROVEN = "compile-unproven"
    SHARD_UPDATE_UNPROVEN = "shard-update-unproven"
    SHARED_GRADIENTS = "shared-gradients"
    TRAINED_ON_SOME_RANKS = "trained-on-some-ranks"
    NOTHING_SAVED = "nothing-saved"
    SAMPLES_UNKNOWN = "samples-unknown"
    SAVE_RACES_TRAINING = "save-races-training"
    OTHER = "other-gap"


@dataclass(frozen=True)
class Gap:
    """A comparison that could not run. With one, there is no ``match``."""

    text: str
    doubt: Doubt = Doubt.OTHER

    @property
    def id(self) -> str:
        return str(self.doubt)


@dataclass(frozen=True)
class Limit:
    """What a ``match`` does not cover."""

    text: str


@dataclass(frozen=True)
class Verified:
    """A comparison that ran and held. Where it has a size, ``error`` is the worst one and ``bound`` what is allowed."""

    what: str
    error: float | None = None
    bound: float | None = None

    @classmethod
    def by(cls, what: str, measures: Sequence[Measure]) -> Verified:
        worst = max(measures, key=lambda measure: measure.error)
        return cls(what, worst.error, worst.bound)


@dataclass(frozen=True)
class Judgement:
    """One run of the script. ``steps`` are the optimizer steps that every rank took."""

    verdict: Verdict
    reason: str
    steps: int = 0
    world_size: int = 0
    findings: tuple[Finding, ...] = ()
    not_checked: tuple[str, ...] = ()
    measures: tuple[Measure, ...] = ()
    failures: tuple[Failure, ...] = ()
    environment: Environment | None = None
    output: str = ""  # the end of what the job printed, where nothing else says why it ended
    verified: tuple[Verified, ...] = ()
    warnings: tuple[Finding, ...] = ()
    gaps: tuple[Gap, ...] = ()  # their texts also open not_checked


@dataclass(frozen=True)
class Tried:
    """The job's checkpoint of this ``number``, from 1. It follows a ``step`` and ``micro_batches`` of the next."""

    number: int
    step: int
    micro_batches: int
    path: str
    saved_at: str | None
    loaded_at: str | None = None


@dataclass(frozen=True)
class Resume:
    """``then`` is the resuming command."""

    then: tuple[str, ...]
    checkpoint: Tried | None = None


@dataclass(frozen=True)
class Check:
    """``retry`` is the last run with ``fixes`` applied, if one applied. Only ``check-resume`` has a ``resume``."""

    command: tuple[str, ...]
    judgement: Judgement
    fixes: tuple[str, ...] = ()
    retry: Judgement | None = None
    resume: Resume | None = None

    @property
    def verified(self) -> bool:
        return self.retry is not None and self.retry.verdict is Verdict.MATCH
