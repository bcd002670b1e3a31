"""A cell of the matrix as the question that a search asks of each environment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..core.cell import Cell
from ..core.errors import BadInput, CannotRun
from ..core.outcome import Verdict
from ..launch.launcher import Launcher
from ..launch.preflight import preflight
from ..versions.cache import Stack
from ..versions.index import Release
from ..versions.probes import brief, command_identity, seen_as, stop_if_disk_full
from ..versions.trial import ProbeResult
from . import support
from .bug_probe import skipped_for, still_needed
from .gate import Gate


@dataclass(frozen=True)
class CellProbe:
    """Good is a ``match`` without fixes. What the catalogue expects of the release plays no part."""

    cell: Cell
    timeout: float
    backend: str = "auto"

    def __post_init__(self) -> None:
        if reason := support.contradiction(self.cell):
            raise BadInput(f"no release can run that cell: {reason}. Change --only.")

    @property
    def identity(self) -> object:
        own_model = self.cell.workload.partition(":")[0].replace(".", "/") + ".py"
        return [self.cell.id, self.timeout, self.backend, command_identity([own_model])]

    def companions(self, package: str, others: Sequence[str]) -> tuple[str, ...]:
        return still_needed(["torch", "numpy", *support.packages(self.cell)], package, others)

    def unmet(self, release: Release) -> str:
        return ""

    def run(self, stack: Stack, package: str, log: Path) -> ProbeResult:
        try:
            with Launcher(self.backend, stack.interpreter) as launcher:
                preflight(launcher, self.cell.world_size)
                attempt = Gate(launcher, [Path()], self.timeout).prove(self.cell).attempt
        except CannotRun as error:
            return skipped_for(error, log)
        tracebacks = [failure.traceback for failure in attempt.failures]
        output = "\n".join([self.cell.id, *tracebacks, f"{attempt.verdict} {attempt.reason}\n"])
        log.write_text(output, errors="replace")
        stop_if_disk_full(output, log)
        detail = attempt.reason if attempt.verdict is Verdict.UNSUPPORTED else f"{attempt.verdict}: {attempt.reason}"
        seen = seen_as(attempt.verdict, brief(detail.removesuffix(": ")), symptom=attempt.verdict.value)
        return replace(seen, projection=attempt.projection) if attempt.verdict is Verdict.MATCH else seen
