"""The shape of a catalogue entry."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..core.cell import Cell
from ..core.outcome import Environment, Verdict
from ..core.traits import Traits


class Onset(IntEnum):
    """When a bug takes hold. Of two bugs in one cell, the earlier is the one that is seen.

    A silent bug lets the run go on, so it is ``LATER`` unless it keeps the others from striking.
    """

    BEFORE_ANY_SYNC = 0
    FIRST_BACKWARD = 1
    END_OF_FIRST_BACKWARD = 2
    NEXT_FORWARD = 3
    HALF_WAY = 4  # a crash or a hang at a save or when a rank joins, before the run is compared with anything
    LATER = 5
    AT_THE_LOAD = 6
    IN_THE_SAMPLES = 7  # of a resumed run. Such a bug explains no other mismatch.
    IN_THE_HOOK = 8  # of a resumed run, which is compared only for as long as the samples are the same


class Topic(Enum):
    """The headings of the catalogue, in the order that a job meets them. Each is a folder of ``entries``."""

    LAUNCH = "Launch and rendezvous"
    NETWORK = "NCCL and the network"
    DEVICES = "Devices"
    COLLECTIVES = "Ranks out of step"
    DATA = "Data and sampling"
    SYNC = "Keeping the ranks in sync"
    TRAINING_LOOP = "The training loop"
    PRECISION = "Mixed precision"
    CHECKPOINTING = "Activation checkpointing"
    RESUME = "Saving and resuming"
    DDP = "DDP and its options"
    JOIN = "Join"
    COMPILE = "Compiling and the Python reducer"
    FSDP = "FSDP"
    PIPELINES = "Pipelines"
    OTHER_STRATEGIES = "Tensor parallelism and DeepSpeed"


@dataclass(frozen=True)
class Detail:
    """What an error says of one case of a bug: ``template`` is filled with the groups of ``pattern``."""

    pattern: str
    template: str

    def read(self, error: str) -> str:
        found = re.search(self.pattern, error)
        return found.expand(self.template) if found else ""


@dataclass(frozen=True)
class Affected:
    """The releases of a package that have the bug, as a version specifier. Empty means all."""

    package: str
    releases: str = ""

    def covers(self, version: str) -> bool:
        # A nightly or a vendor's build counts as the release that it leads to.
        return Version(version).base_version in SpecifierSet(self.releases)


@dataclass(frozen=True)
class Fix:
    """Describes ``repro/fixes/<bug id>.py``. ``overrides`` are the settings of a cell that it replaces.

    One that only changes a setting of the user's is a workaround, and ``setting`` is what they would type.
    It takes effect on the ``releases`` of torch, a version specifier. ``brings`` are the bugs that it would uncover,
    and so cures too.
    """

    summary: str
    cost: str
    overrides: Callable[[Cell, Traits], Mapping[str, object]] = lambda cell, traits: {}
    setting: str = ""
    releases: str = ""
    brings: tuple[str, ...] = ()

    def works_on(self, environment: Environment) -> bool:
        return Affected("torch", self.releases).covers(environment.torch)

    @property
    def kind(self) -> str:
        return "workaround" if self.setting else "fix"

    @property
    def description(self) -> str:
        return f"sets {self.setting}; {self.summary}" if self.setting else self.summary


@dataclass(frozen=True)
class OriginalStack:
    """The stack of the upstream report. ``note`` says what was chosen where the report is silent."""

    python: str
    requirements: tuple[str, ...]
    as_of: str
    note: str = ""


@dataclass(frozen=True)
class Bug:
    """All that the project knows about one bug.

    ``signatures`` are regular expressions for its error, searched in the error's type and message. Where
    two bugs share one, ``clues`` are expressions in the traceback or log that speak for this one.
    ``also_raises`` has errors that mostly mean another bug, and count for this one only in a cell that it strikes.
    It ``overrules`` the bugs whose wider signatures also fit its error.
    ``strikes`` is its trigger as a test of a matrix cell, on a release that is ``affected``.
    ``or_else`` are its other symptoms: ranks whose collectives do not match hang or abort, by their tensors' sizes.
    ``example`` is the smallest cell that it strikes, as ``axis=value`` words, in raw torch unless they name a
    framework. It stands in for a script.
    ``no_diff`` says why there is no change to upstream's source, in words that follow "it has no diff:".
    ``cures`` has, for a framework's package, the advice in its terms.
    """

    id: str
    title: str
    topic: Topic
    symptom: Verdict
    cause: str
    trigger: str
    advice: str
    links: tuple[str, ...] = ()
    affected: tuple[Affected, ...] = ()
    signatures: tuple[str, ...] = ()
    also_raises: tuple[str, ...] = ()
    clues: tuple[str, ...] = ()
    overrules: tuple[str, ...] = ()
    detail: Detail | None = None
    fix: Fix | None = None
    original: OriginalStack | None = None
    onset: Onset = Onset.LATER
    or_else: tuple[Verdict, ...] = ()
    example: str = ""
    no_diff: str = ""
    cures: tuple[tuple[str, str], ...] = ()
    strikes: Callable[[Cell, Traits, Environment], bool] = field(default=lambda cell, traits, stack: False, repr=False)

    @property
    def symptoms(self) -> tuple[Verdict, ...]:
        return self.symptom, *self.or_else

    @property
    def example_filters(self) -> list[str]:
        words = self.example.split()
        return words if "framework=" in self.example else ["framework=torch", *words]

    @property
    def why_no_diff(self) -> str:
        """For a bug that has no diff: its own reason, or the usual one."""
        if self.no_diff:
            return self.no_diff
        if self.affected:
            return "no change to upstream's source has been proven"
        return "it comes from a script, its settings or its machine, and the catalogue blames no release for it"

    def advice_under(self, framework: str) -> str:
        return dict(self.cures).get(framework, self.advice)

    def signed(self, error: str) -> bool:
        return any(re.search(signature, error) for signature in self.signatures)

    def affects(self, environment: Environment) -> bool:
        """Whether one of the affected packages is installed at an affected release.

        ``lightning`` brings ``pytorch-lightning`` with it, perhaps at another release, so the first
        installed package of ``affected`` decides.
        """
        for affected in self.affected:
            version = environment.version(affected.package)
            if version:
                return affected.covers(version)
        return not self.affected
