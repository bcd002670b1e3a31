"""A check of the user's script as the question that a search asks of each environment."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..core.outcome import Verdict
from ..versions import probes
from ..versions.cache import Stack
from ..versions.index import Release
from ..versions.trial import EnvironmentFault, ProbeResult, Result
from . import injection, job
from .judge import judge
from .sandbox import scratch
from .sandbox.access import Access


@contextlib.contextmanager
def _environ(variables: Mapping[str, str]) -> Iterator[None]:
    """A check finds its command, and starts it, with this process's own variables."""
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@dataclass(frozen=True)
class CheckProbe:
    """Good is a ``match`` of the script as it is, without fixes. ``inconclusive`` is a skip."""

    command: Sequence[str]
    steps: int
    timeout: float
    backend: str = "auto"
    access: Access = field(default_factory=Access)

    @property
    def identity(self) -> object:
        settings = [self.steps, self.timeout, self.backend, repr(self.access)]
        return ["check", *probes.command_identity(self.command), *settings]

    def companions(self, package: str, others: Sequence[str]) -> tuple[str, ...]:
        return ()

    def unmet(self, release: Release) -> str:
        return ""

    def run(self, stack: Stack, package: str, log: Path) -> ProbeResult:
        if skip := probes.import_failure(stack, package, log):
            return skip
        if problem := probes.runs_outside(self.command[0], stack):
            log.write_text(f"{problem}\n", errors="replace")
            return ProbeResult(Result.SKIPPED, problem)
        with _environ(probes.command_variables(stack, self.backend)), scratch.create() as place:
            injection.require_command(self.command, "ddp-repro bisect ... --check")
            watched = job.run(self.command, place, self.steps, self.timeout, (), self.access)
            judged = judge(watched)
        bug = judged.findings[0].id if judged.findings else None
        detail = f"{judged.verdict} ({bug}): {judged.reason}" if bug else f"{judged.verdict}: {judged.reason}"
        log.write_text(f"{watched.output}\n{detail}\n", errors="replace")
        if judged.verdict is not Verdict.MATCH:
            probes.stop_if_disk_full(watched.output, log)
        if judged.verdict is Verdict.CRASH and "No module named" in judged.reason:
            return ProbeResult(Result.SKIPPED, probes.brief(detail), mishap=EnvironmentFault.MISSING_MODULE)
        return probes.seen_as(judged.verdict, probes.brief(detail), symptom=bug or judged.verdict.value)
