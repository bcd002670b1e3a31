"""A catalogue bug as the question that a search asks of each environment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from .. import reproductions
from ..catalogue import Bug
from ..catalogue.entry import Affected
from ..errors import CannotRun
from ..outcome import Verdict
from ..reproduce import reproduce, requirements
from .cache import Stack
from .index import Release
from .probes import brief, failure, import_failure, last_error, stop_if_disk_full
from .resolve import parse
from .trial import Mishap, Result, Seen

_RESULTS = {Verdict.MATCH: Result.GOOD, Verdict.UNSUPPORTED: Result.UNSUPPORTED, Verdict.INCONCLUSIVE: Result.SKIPPED}


@dataclass(frozen=True)
class BugProbe:
    """Bad is the bug's own signature and nothing else. Good is a ``match`` against one device."""

    bug: Bug
    timeout: float

    @property
    def identity(self) -> object:
        return [self.bug.id, self.timeout]

    def companions(self, package: str, others: Sequence[str]) -> tuple[str, ...]:
        """What the reproduction needs besides ``package`` and the requirements that the user gave."""
        given: set[str] = {canonicalize_name(package), *(parse(text).name for text in others)}
        if "pytorch-lightning" in given:
            given.add("lightning")  # a script would prefer it to the release under test
        needed = (text for text in requirements(self.bug) if parse(text).name not in given)
        # Either serves, but until 2022 the name "lightning" belonged to an unrelated project.
        return tuple("pytorch-lightning" if text == "lightning" else text for text in needed)

    def unmet(self, release: Release) -> str:
        for need in map(parse, reproductions.script(self.bug.id).variants[0].needs):
            if need.name == release.package and not Affected(need.name, str(need.specifier)).covers(
                str(release.version)
            ):
                return f"the reproduction needs {need}"
        return ""

    def run(self, stack: Stack, package: str, log: Path) -> Seen:
        try:
            found = reproduce(self.bug, python=stack.interpreter, timeout=self.timeout, first_variant_only=True)
        except CannotRun as error:
            log.write_text(f"{error}\n", errors="replace")
            stop_if_disk_full(str(error), log)
            return Seen(Result.SKIPPED, f"does not import: {last_error(str(error))}", mishap=Mishap.MISSING_MODULE)
        attempt = found.attempt
        parts = ("" if attempt.verdict is Verdict.UNSUPPORTED else attempt.verdict, attempt.reason)
        detail = brief(": ".join(filter(None, parts)))
        result = Result.BAD if found.bug == self.bug.id else _RESULTS.get(attempt.verdict, Result.CHANGED)
        # Asked only now, because a script may have to prepare its own imports, as Bagua's does.
        skip = import_failure(stack, package, log) if result is Result.CHANGED else None
        log.write_text(f"{found.log}\n{attempt.verdict} {attempt.reason}\n", errors="replace")
        if result is not Result.CHANGED:
            return Seen(result, detail)
        stop_if_disk_full(found.log, log)
        return skip or failure(result, detail, stack, package)
