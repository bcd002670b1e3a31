"""Tries the drawn cells until the time is up, and sorts each failure into its family."""

from __future__ import annotations

import concurrent.futures as futures
import dataclasses
import re
import threading
import time
from collections.abc import Callable, Iterator

from ...catalogue import prediction as catalogue
from ...core import parity
from ...core.cell import Cell
from ...core.outcome import Attempt, Prediction, Verdict
from ..choices import Choices
from ..prover import Prover
from ..resumed import AFTER_THE_RESUME
from .draws import Draws, ingredients
from .shrinking import contains, shrink
from .state import REPEATS, Family, HuntState

# What varies between two runs into one error: numbers, addresses, and the names that it quotes.
_DETAILS = re.compile(r"0x[0-9a-f]+|\d+|'[^']*'")
_SYMPTOM_LENGTH = 80
# Once a known bug has shown in so many cells, few of its cells still run without the fix. Those few would tell if its
# entry claimed too much.
_ENOUGH_OF_A_KNOWN_BUG, _STILL_ONE_IN = 3, 10


def _symptom(attempt: Attempt) -> str:
    if attempt.verdict is Verdict.MISMATCH:
        wrong = "other samples" if parity.differs_in_samples(attempt) else "wrong gradients or weights"
        return wrong + " after a resume" * attempt.reason.startswith(AFTER_THE_RESUME)
    if not attempt.failures or attempt.verdict is Verdict.INCONCLUSIVE:
        return _DETAILS.sub("_", attempt.reason)[:_SYMPTOM_LENGTH]
    first = attempt.failures[0]
    # Such ranks wait for ever or abort, by the sizes of their tensors.
    if attempt.verdict is Verdict.HANG or "mismatched collectives" in first.message:
        return "the ranks' collectives do not match"
    return _DETAILS.sub("_", " ".join((first.cause or first.text).split()))[:_SYMPTOM_LENGTH]


def _alike(one: Family, other: Family) -> bool:
    return one.bug == other.bug and (one.bug is not None or one.symptom == other.symptom)


class Hunter:
    """``changed`` is called, from any thread, whenever ``state`` has grown."""

    def __init__(self, prover: Prover, start: HuntState, only: Choices, changed: Callable[[], None]) -> None:
        self._prover, self._state, self._changed = prover, start, changed
        self._draws = Draws(start.seed, only, self._predict_with_fixes)
        self._began = time.monotonic() - start.seconds
        self._lock = threading.Lock()
        self._seen: dict[tuple[Cell, tuple[str, ...]], Family] = {}

    @property
    def state(self) -> HuntState:
        return dataclasses.replace(self._state, seconds=time.monotonic() - self._began)

    def hunt(self, jobs: int) -> None:
        """A failure that is being shrunk when the time is up is still finished. An error ends every rank."""
        running: set[futures.Future[None]] = set()
        with futures.ThreadPoolExecutor(jobs) as pool:
            try:
                for place, cell in self._cells_to_try():
                    running.add(pool.submit(self._try, place, cell))
                    if len(running) == jobs:
                        done, running = futures.wait(running, return_when=futures.FIRST_COMPLETED)
                        for future in done:
                            future.result()
                for future in running:
                    future.result()
            except BaseException:
                self._prover.launcher.cancel()
                raise

    def _cells_to_try(self) -> Iterator[tuple[int, Cell]]:
        start, seconds = self._state, 60 * self._state.minutes
        for place, cell in enumerate(self._draws):
            if place >= start.drawn:
                if self._state.drawn and self.state.seconds >= seconds:
                    return
                with self._lock:
                    self._update(drawn=place + 1, unfinished=(*self._state.unfinished, place))
            if place in self._state.unfinished:
                yield place, cell

    def _update(self, **fields: object) -> None:
        self._state = dataclasses.replace(self._state, **fields)  # type: ignore[arg-type]

    def _fixes(self, cell: Cell) -> tuple[str, ...]:
        """Those that leave no known bug in the cell. Empty if it has none, or one that they cannot cure."""
        bug, environment = self._predicted(cell), self._prover.launcher.environment
        return catalogue.cure(bug, cell, self._prover.traits(cell), environment) if bug else ()

    def _predict_with_fixes(self, cell: Cell) -> Prediction:
        return Prediction(Verdict.MATCH) if self._fixes(cell) else self._prover.predict(cell)

    def _has_shown_often(self, bug: str | None) -> bool:
        return any(family.bug == bug and family.cells >= _ENOUGH_OF_A_KNOWN_BUG for family in self._state.families)

    def _try(self, place: int, cell: Cell) -> None:
        fixes, found = self._fixes(cell), []
        if not (fixes and place % _STILL_ONE_IN and self._has_shown_often(self._predicted(cell))):
            found.append(self._sort(self._observe(cell, fixed=False), fixed=False))
        if fixes:
            found.append(self._sort(self._observe(cell, fixed=True), fixed=True))
        with self._lock:
            for where, family in found:
                if where:
                    self._update(**{where: _counted(getattr(self._state, where), family)})
            unfinished = tuple(other for other in self._state.unfinished if other != place)
            self._update(tried=self._state.tried + 1, unfinished=unfinished)
        self._changed()

    def _sort(self, seen: Family, fixed: bool) -> tuple[str | None, Family]:
        """The list of the hunt's state that a result belongs in, and its family there."""
        if seen.verdict is Verdict.MATCH:
            bug = None if fixed else self._predicted(seen.cell)
            return "spared" if bug else None, dataclasses.replace(seen, bug=bug)
        if seen.verdict is Verdict.INCONCLUSIVE:
            return "inconclusive", seen
        for family in self._state.families:
            if _alike(family, seen) and (family.bug or contains(seen.cell, family.cell)):
                return "families", family
        if seen.bug:  # the catalogue knows its trigger, so only the end of the shrinking has to run
            smallest = self._observe(shrink(seen.cell, lambda cell: self._predicted(cell) == seen.bug), fixed=False)
            return "families", smallest if self._fails_like(seen, smallest) else seen

        def still_fails(cell: Cell) -> bool:
            supported = self._prover.predict(cell).verdict is not Verdict.UNSUPPORTED
            return supported and self._fails_like(seen, self._observe(cell, fixed))

        smallest = self._observe(shrink(seen.cell, still_fails), fixed)
        for family in self._state.families:
            if _alike(family, smallest) and family.cell == smallest.cell:
                return "families", family
        repeated = sum(self._fails_like(seen, self._run(smallest.cell, smallest.fixes)) for _ in range(REPEATS))
        return "families" if repeated == REPEATS else "flaky", dataclasses.replace(smallest, repeated=repeated)

    @staticmethod
    def _fails_like(seen: Family, other: Family) -> bool:
        return other.verdict in (Verdict.MISMATCH, Verdict.CRASH, Verdict.HANG) and _alike(seen, other)

    def _predicted(self, cell: Cell) -> str | None:
        return self._prover.predict(cell).bug

    def _observe(self, cell: Cell, fixed: bool) -> Family:
        """Failures shrink through the same few cells, so a result is remembered."""
        key = cell, self._fixes(cell) if fixed else ()
        if key not in self._seen:
            self._seen.setdefault(key, self._run(*key))
        return self._seen[key]

    def _run(self, cell: Cell, fixes: tuple[str, ...]) -> Family:
        """A family of one. A bug explains it only if the cell has its trigger: a signature alone can be another's."""
        attempt = self._prover.attempt(cell, fixes)
        with self._lock:
            self._update(runs=self._state.runs + 1)
        triggered = catalogue.striking(cell, self._prover.traits(cell), self._prover.launcher.environment)
        shown = [bug.id for bug in triggered if catalogue.shows(bug, attempt) and not fixes]
        return Family(cell, attempt.verdict, next(iter(shown), None), 1, attempt.reason, _symptom(attempt), fixes=fixes)


def _counted(families: tuple[Family, ...], member: Family) -> tuple[Family, ...]:
    """With one more cell in the member's family, which is new if there is none. It keeps its smallest cell."""
    failed = member.verdict not in (Verdict.MATCH, Verdict.INCONCLUSIVE)
    for index, family in enumerate(families):
        if _alike(family, member) and (family.bug or not failed or family.cell == member.cell):
            smallest = min(family, member, key=lambda each: len(ingredients(each.cell)))
            return (*families[:index], dataclasses.replace(smallest, cells=family.cells + 1), *families[index + 1 :])
    return (*families, dataclasses.replace(member, cells=1))
