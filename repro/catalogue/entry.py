"""The shape of a catalogue entry."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..cell import Cell, Traits
from ..outcome import Environment, Verdict


class Onset(IntEnum):
    """When a bug takes hold. Of two bugs in one cell, the earlier is the one that is seen."""

    BEFORE_ANY_SYNC = 0
    FIRST_BACKWARD = 1
    END_OF_FIRST_BACKWARD = 2
    NEXT_FORWARD = 3
    LATER = 4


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
    """Describes ``repro/fixes/<bug id>.py``. ``overrides`` are the settings of a cell that it replaces."""

    summary: str
    cost: str
    overrides: Callable[[Cell], Mapping[str, object]] = lambda cell: {}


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
    ``strikes`` is its trigger as a test of a matrix cell, on a release that is ``affected``.
    """

    id: str
    title: str
    symptom: Verdict
    cause: str
    trigger: str
    advice: str
    links: tuple[str, ...] = ()
    affected: tuple[Affected, ...] = ()
    signatures: tuple[str, ...] = ()
    clues: tuple[str, ...] = ()
    fix: Fix | None = None
    original: OriginalStack | None = None
    onset: Onset = Onset.LATER
    strikes: Callable[[Cell, Traits, Environment], bool] = field(default=lambda cell, traits, stack: False, repr=False)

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
