"""Runs a probe on a release: chooses the environment, builds it, and keeps the log."""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..core.errors import BadInput
from .environments import Builder
from .index import Index, Release
from .journal import Journal
from .kept import KeptPackages
from .probes import Probe
from .requirements import newest_pin_date, parse
from .resolve import Request
from .trial import EnvironmentFault, ProbeResult, Purpose, Result, Trial
from .uv_tool import Uninstallable


@dataclass(frozen=True)
class ExtraPackages:
    """What the user wants beside every release. A stack is no older than ``date``, that of its newest part."""

    requirements: tuple[str, ...]
    date: datetime.date | None
    kept: KeptPackages

    @classmethod
    def checked(
        cls, package: str, requirements: tuple[str, ...], index: Index, keep: Sequence[str] = ()
    ) -> ExtraPackages:
        parsed = list(map(parse, requirements))
        if any(requirement.name == package for requirement in parsed):
            raise BadInput(f"--with names {package}, which the search chooses. Leave it out.")
        kept = KeptPackages.checked(keep, taken=[package, *(requirement.name for requirement in parsed)])
        dates = [newest_pin_date(parsed, index), *kept.dates(index)]
        return cls(requirements, max(filter(None, dates), default=None), kept)

    @property
    def identity(self) -> object:
        return [self.requirements, self.kept.versions]

    def request(self, release: Release, companions: Sequence[str]) -> Request:
        """``companions`` are what the probe needs. Their pins do not move the date."""
        date = max(release.date, self.date or release.date) if release.date else None
        wanted = (release.pin, *self.requirements, *self.kept.lacking(companions))
        return Request(wanted, self.kept.python, date, held=self.kept.preferences, kept=self.kept)


@dataclass(frozen=True)
class ProbeRunner:
    builder: Builder
    journal: Journal

    def run(self, probe: Probe, release: Release, requests: Iterable[Request], purpose: Purpose) -> Trial:
        """The trial in the first of ``requests`` that installs and imports, or else the skip of the last."""
        log = self.journal.new_log(f"{release.package}-{release.version}")
        trial = unbuilt = Trial(str(release.version), release.date, purpose, ProbeResult(Result.SKIPPED), log)
        if unmet := probe.unmet(release):
            log.write_text(f"{unmet}\n", errors="replace")
            return dataclasses.replace(unbuilt, seen=ProbeResult(Result.UNSUPPORTED, unmet))
        keys = set()
        for request in requests:
            try:
                plan = self.builder.plan(request)
                if plan.key in keys:
                    continue
                keys.add(plan.key)
                with self.builder.built(plan) as stack:
                    seen = probe.run(stack, release.package, log)
            except Uninstallable as error:
                log.write_text(f"{error}\n", errors="replace")
                trial = dataclasses.replace(unbuilt, seen=ProbeResult(Result.SKIPPED, str(error)))
                continue
            kept = request.kept.versions
            trial = dataclasses.replace(unbuilt, seen=seen, python=stack.python, packages=stack.packages, kept=kept)
            if seen.mishap is not EnvironmentFault.MISSING_MODULE:
                break
        return trial
