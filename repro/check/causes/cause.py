"""What a broken invariant is put down to."""

from __future__ import annotations

from dataclasses import dataclass

from ...catalogue import Bug
from ...core import parity
from ...core.outcome import Measure
from ..finding import Finding


@dataclass(frozen=True)
class Cause:
    """``detail`` is what the line at ``location`` does. ``advice`` and ``parameters`` replace the general ones."""

    bug: Bug
    detail: str
    location: str | None
    advice: str = ""
    parameters: tuple[str, ...] = ()

    def behind(self, seen: Measure, summary: str = "") -> Finding:
        summary, names = summary or parity.describe(seen), self.parameters or seen.parameters
        return Finding(self.bug, summary, self.detail, self.location, seen.step, names, advice=self.advice)
