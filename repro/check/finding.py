"""What a check found."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..outcome import Environment, Failure, Measure, Verdict


@dataclass(frozen=True)
class Finding:
    """One fault. ``bug`` is its catalogue id, or ``None`` for an error that the catalogue does not know.

    ``summary`` is what was seen, and ``detail`` what ``location`` does to cause it. ``fix`` is the id of a fix
    that applies although it is another bug's.
    """

    verdict: Verdict
    bug: str | None
    summary: str
    detail: str = ""
    location: str | None = None
    step: int | None = None
    parameters: tuple[str, ...] = ()
    ranks: tuple[str, ...] = ()
    fix: str | None = None


@dataclass
class Ledger:
    """Where each comparison writes. A ``gap`` is a comparison that could not run; a ``limit`` never applies."""

    findings: list[Finding] = field(default_factory=list)
    measures: list[Measure] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)

    def mismatch(
        self,
        bug: str,
        summary: str,
        detail: str,
        location: str | None,
        step: int,
        parameters: tuple[str, ...] = (),
        fix: str | None = None,
    ) -> None:
        """Only the first sighting of a bug is kept."""
        if all(finding.bug != bug for finding in self.findings):
            self.findings.append(Finding(Verdict.MISMATCH, bug, summary, detail, location, step, parameters, fix=fix))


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


@dataclass(frozen=True)
class Check:
    """``retry`` is the last run with ``fixes`` applied, if one applied."""

    command: tuple[str, ...]
    judgement: Judgement
    fixes: tuple[str, ...] = ()
    retry: Judgement | None = None

    @property
    def verified(self) -> bool:
        return self.retry is not None and self.retry.verdict is Verdict.MATCH
