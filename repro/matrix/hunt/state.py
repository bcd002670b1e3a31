"""What a hunt has found so far, which is also all that it needs to go on."""

from __future__ import annotations

from dataclasses import dataclass

from ...core.cell import Cell
from ...core.outcome import Environment, Verdict

# Runs of the smallest cell after the one that found it. A fault that strikes one run in two passes one time in eight.
REPEATS = 3


@dataclass(frozen=True)
class Family:
    """Failures with one cause. ``cell`` is the smallest, and ``cells`` counts those that were drawn.

    ``bug`` is ``None`` where the catalogue does not explain it. ``symptom`` is what its members have in common, and
    ``repeated`` how many of the further runs of ``cell`` showed that again. It shows only with ``fixes``,
    as the bugs that those cure hide it.
    """

    cell: Cell
    verdict: Verdict
    bug: str | None
    cells: int
    reason: str
    symptom: str
    repeated: int = REPEATS
    fixes: tuple[str, ...] = ()


@dataclass(frozen=True)
class HuntState:
    """``drawn`` cells were begun, and those at the ``unfinished`` places among them are not yet counted as ``tried``.

    ``runs`` include shrinking and repeats. ``flaky`` failures did not come every time. ``inconclusive`` are cells
    that proved nothing, and ``spared`` those that matched although a known bug should strike them.
    """

    environment: Environment
    seed: int
    minutes: float
    arguments: tuple[str, ...] = ()
    seconds: float = 0.0
    tried: int = 0
    runs: int = 0
    drawn: int = 0
    unfinished: tuple[int, ...] = ()
    families: tuple[Family, ...] = ()
    flaky: tuple[Family, ...] = ()
    inconclusive: tuple[Family, ...] = ()
    spared: tuple[Family, ...] = ()

    @property
    def unexplained(self) -> list[Family]:
        return [family for family in self.families if family.bug is None]
