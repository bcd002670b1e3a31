"""Which of a check's results fail it. That sets the exit status, and never the verdict."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from .. import catalogue
from ..core.errors import BadInput, CannotRun, unknown
from ..core.outcome import Verdict
from .finding import Doubt, Finding, Gap, Judgement

FAULT_STATUS = 1


@dataclass(frozen=True)
class Acceptance:
    """``allowed`` are ids of bugs and gaps. Under ``strict``, a warning counts as a finding."""

    allowed: tuple[str, ...] = ()
    strict: bool = False

    @classmethod
    def of(cls, typed: Iterable[str], strict: bool) -> Acceptance:
        """Each of ``typed`` is one id, or several with commas or spaces between them."""
        known = [*(bug.id for bug in catalogue.bugs()), *map(str, Doubt)]
        allowed = " ".join(typed).replace(",", " ").split()
        for name in allowed:
            if name not in known:
                raise BadInput(f"--allow: {unknown('bug or gap', name, known)}")
        return cls(tuple(dict.fromkeys(allowed)), strict)

    def allows(self, found: Finding | Gap) -> bool:
        return found.id in self.allowed

    def accepted(self, judged: Judgement) -> list[str]:
        """The allowed ids that this run needed."""
        seen = {found.id for found in judged.findings + judged.warnings} | {gap.id for gap in judged.gaps}
        return [name for name in self.allowed if name in seen]

    def exit_status(self, judged: Judgement) -> int:
        faults = judged.findings + judged.warnings if self.strict else judged.findings
        if not all(map(self.allows, faults)):
            return FAULT_STATUS
        nothing_ran = judged.verdict is Verdict.INCONCLUSIVE and not judged.gaps
        if nothing_ran or not all(map(self.allows, judged.gaps)):
            return CannotRun.exit_status
        return 0
