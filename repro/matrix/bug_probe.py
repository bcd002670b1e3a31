"""A catalogue bug as the question that a search asks of each environment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from ..catalogue import Bug
from ..catalogue.entry import Affected
from ..core.errors import BackendBroken, CannotRun
from ..core.outcome import Verdict
from ..versions.cache import Stack
from ..versions.index import Release
from ..versions.probes import RESULTS, brief, failure, import_failure, last_error, stop_if_disk_full
from ..versions.requirements import parse
from ..versions.trial import EnvironmentFault, ProbeResult, Result
from .reproduce import reproduce, requirements, script_of


def still_needed(needs: Sequence[str], package: str, others: Sequence[str]) -> tuple[str, ...]:
    """Those of ``needs`` that are neither the searched package nor among the user's own requirements."""
    given: set[str] = {canonicalize_name(package), *(parse(text).name for text in others)}
    if "pytorch-lightning" in given:
        given.add("lightning")  # a script would prefer it to the release under test
    needed = (text for text in needs if parse(text).name not in given)
    # Either serves, but until 2022 the name "lightning" belonged to an unrelated project.
    return tuple("pytorch-lightning" if text == "lightning" else text for text in needed)


def skipped_for(error: CannotRun, log: Path) -> ProbeResult:
    """A stack on which no rank could start."""
    log.write_text(f"{error}\n", errors="replace")
    stop_if_disk_full(str(error), log)
    if isinstance(error, BackendBroken):
        return ProbeResult(Result.SKIPPED, brief(str(error)))
    return ProbeResult(
        Result.SKIPPED, f"does not import: {last_error(str(error))}", mishap=EnvironmentFault.MISSING_MODULE
    )


@dataclass(frozen=True)
class BugProbe:
    """Bad is the bug's own signature and nothing else. Good is a ``match`` against one device."""

    bug: Bug
    timeout: float
    backend: str = "auto"

    @property
    def identity(self) -> object:
        return [self.bug.id, self.timeout, self.backend]

    def companions(self, package: str, others: Sequence[str]) -> tuple[str, ...]:
        return still_needed(requirements(self.bug), package, others)

    def unmet(self, release: Release) -> str:
        for need in map(parse, script_of(self.bug).variants[0].needs):
            if need.name == release.package and not Affected(need.name, str(need.specifier)).covers(
                str(release.version)
            ):
                return f"the reproduction needs {need}"
        return ""

    def run(self, stack: Stack, package: str, log: Path) -> ProbeResult:
        try:
            found = reproduce(
                self.bug, python=stack.interpreter, backend=self.backend, timeout=self.timeout, first_variant_only=True
            )
        except CannotRun as error:
            return skipped_for(error, log)
        attempt = found.attempt
        parts = ("" if attempt.verdict is Verdict.UNSUPPORTED else attempt.verdict, attempt.reason)
        detail = brief(": ".join(filter(None, parts)))
        result = Result.BAD if found.bug == self.bug.id else RESULTS.get(attempt.verdict, Result.CHANGED)
        # Asked only now, because a script may have to prepare its own imports, as Bagua's does.
        skip = import_failure(stack, package, log) if result is Result.CHANGED else None
        log.write_text(f"{found.log}\n{attempt.verdict} {attempt.reason}\n", errors="replace")
        if result is not Result.CHANGED:
            return ProbeResult(result, detail)
        stop_if_disk_full(found.log, log)
        return skip or failure(result, detail, stack, package)
