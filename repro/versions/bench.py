"""Runs a probe on a release: chooses the environment, builds it, and keeps the log."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from .environments import Builder
from .index import Release
from .journal import Journal
from .probes import Probe
from .resolve import Request
from .trial import Purpose, Result, Seen, Trial
from .uv_tool import Uninstallable


@dataclass(frozen=True)
class Bench:
    builder: Builder
    journal: Journal

    def run(self, probe: Probe, release: Release, requests: Iterable[Request], purpose: Purpose) -> Trial:
        """The trial in the first of ``requests`` that installs and imports, or else the skip of the last."""
        log = self.journal.new_log(f"{release.package}-{release.version}")
        trial = unbuilt = Trial(str(release.version), release.date, purpose, Seen(Result.SKIPPED), log)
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
            if not seen.unimportable:
                break
        return trial
