"""Runs a probe on a release: chooses the environment, builds it, and keeps the log."""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..errors import BadInput
from .environments import Builder
from .index import Index, Release
from .journal import Journal
from .probes import Probe
from .resolve import Request, admitted, parse, pinned
from .trial import Mishap, Purpose, Result, Seen, Trial
from .uv_tool import Uninstallable


@dataclass(frozen=True)
class Beside:
    """What the user wants beside every release. A stack is no older than ``date``, that of the newest pin."""

    requirements: tuple[str, ...]
    date: datetime.date | None

    @classmethod
    def checked(cls, package: str, requirements: tuple[str, ...], index: Index) -> Beside:
        parsed = [parse(text) for text in requirements]
        if any(requirement.name == package for requirement in parsed):
            raise BadInput(f"--with names {package}, which the search chooses. Leave it out.")
        found = [(requirement, admitted(requirement, index)) for requirement in parsed]
        dates = [releases[0].date for requirement, releases in found if pinned(requirement)]
        return cls(requirements, max(filter(None, dates), default=None))

    def request(self, release: Release, companions: Sequence[str]) -> Request:
        """``companions`` are what the probe needs. Their pins do not move the date."""
        date = max(release.date, self.date or release.date) if release.date else None
        return Request((release.pin, *self.requirements, *companions), as_of=date)


@dataclass(frozen=True)
class Bench:
    builder: Builder
    journal: Journal

    def run(self, probe: Probe, release: Release, requests: Iterable[Request], purpose: Purpose) -> Trial:
        """The trial in the first of ``requests`` that installs and imports, or else the skip of the last."""
        log = self.journal.new_log(f"{release.package}-{release.version}")
        trial = unbuilt = Trial(str(release.version), release.date, purpose, Seen(Result.SKIPPED), log)
        if unmet := probe.unmet(release):
            log.write_text(f"{unmet}\n")
            return dataclasses.replace(unbuilt, seen=Seen(Result.UNSUPPORTED, unmet))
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
                log.write_text(f"{error}\n")
                trial = dataclasses.replace(unbuilt, seen=Seen(Result.SKIPPED, str(error)))
                continue
            trial = dataclasses.replace(unbuilt, seen=seen, python=stack.python, packages=stack.packages)
            if seen.mishap is not Mishap.MISSING_MODULE:
                break
        return trial
