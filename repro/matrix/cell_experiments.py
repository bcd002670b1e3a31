"""How one run of a cell is trained, repeated on one device and judged."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from ..catalogue import prediction as catalogue
from ..core import parity
from ..core.axes import Switch
from ..core.cell import AXES, Cell, CommHook
from ..core.observed import Observed, ObservedRank
from ..core.outcome import Attempt, Prediction, Verdict
from ..core.trace import Trace, read_trace
from ..core.traits import Traits
from ..launch.launcher import Launch, Launcher
from . import repeatability, replays, resumed
from .experiment import Experiment
from .projecting import projection_of
from .replays import SharedReplays
from .training.histories import read_history

Prepare = Callable[[], None]


class Prover(Protocol):
    """What an experiment needs of the prover that runs it."""

    launcher: Launcher
    folders: tuple[str, ...]
    replays: SharedReplays

    def predict(self, cell: Cell) -> Prediction: ...

    def traits(self, cell: Cell) -> Traits: ...

    def launch(self, cell: Cell, job: str, *args: object, **options: Any) -> Launch: ...


class CellExperiment(Experiment):
    def __init__(self, prover: Prover, cell: Cell, fixes: Sequence[str], prepare: Prepare | None) -> None:
        super().__init__(prover.launcher, fixes)
        self._prover, self._cell, self._prepare = prover, cell, prepare
        self._resumed = False  # whether the run at hand is the one that loads a save

    def predict(self) -> Prediction:
        return self._prover.predict(self._cell)

    def train(self, folder: Path) -> Launch:
        call = "train_cell", self._cell, self._prover.folders, self.fixes, self._prepare, self._resumed
        return self._prover.launch(self._cell, *call, world_size=self._cell.world_size, folder=folder)

    def repeat_on_one_device(self, ranks: Sequence[Trace], folder: Path) -> Launch | None:
        if self._cell.has_own_workload:  # twice, to see whether it agrees with itself
            return self._replay(folder, again=False) or self._replay(folder, again=True)
        key = replays.key(self._cell, ranks)
        if not self._prover.replays.copy_into(folder, key):
            if failed := self._replay(folder, again=False):
                return failed
            self._prover.replays.keep(folder, key)
        return None

    def _replay(self, folder: Path, again: bool) -> Launch | None:
        call = "replay_cell", self._cell, self._prover.folders, again, self._resumed
        launch = self._prover.launch(self._cell, *call, world_size=1, group=False, folder=folder)
        return launch if launch.failures else None

    def compare(self, ranks: Sequence[Trace], folder: Path) -> Attempt:
        return self._with_evidence(self._against_the_replay(ranks, folder), ranks)

    @property
    def _cell_in_force(self) -> Cell:
        return catalogue.with_fixes(self._cell, self._prover.traits(self._cell), self.fixes)

    def _against_the_replay(self, ranks: Sequence[Trace], folder: Path) -> Attempt:
        cell = self._cell_in_force
        replay, large_batch, excuse = read_trace(folder, "replay"), read_trace(folder, "large_batch"), ""
        if cell.has_own_workload:
            if reason := repeatability.not_repeatable(ranks, replay, read_trace(folder, "again")):
                return Attempt(Verdict.INCONCLUSIVE, reason)
            excuse = repeatability.no_large_batch(replay, large_batch, cell.precision)
        compared = _as_if_the_last_went_on(ranks, Observed.of(ranks)) if cell.joins else ranks
        rounding = _rounding_of_its_own(cell, self._prover.traits(cell))
        attempt = parity.judge(compared, replay, None if excuse else large_batch, cell.precision, rounding)
        notes = (f"not compared with one large batch: {excuse}",) if excuse else ()
        return dataclasses.replace(attempt, notes=notes, projection=projection_of(replay))

    def _with_evidence(self, attempt: Attempt, ranks: Sequence[Trace]) -> Attempt:
        observed = Observed.of(ranks)
        attempt = dataclasses.replace(attempt, evidence=_evidence(observed.ranks[0]))
        if attempt.verdict is Verdict.MATCH and (missed := self._cell_in_force.without_effect(observed)):
            reason = f"the gradients match, but a setting did not take effect: {missed}"
            return dataclasses.replace(attempt, verdict=Verdict.INCONCLUSIVE, reason=reason)
        return attempt

    def explain(self, attempt: Attempt) -> str | None:
        return catalogue.explanation(attempt, self._cell, self._prover.traits(self._cell), self.launcher.environment)


class ResumeExperiment(CellExperiment):
    """First the run that saves, as any other cell. If that matches, the run that loads, in the same folder."""

    def repeat_on_one_device(self, ranks: Sequence[Trace], folder: Path) -> Launch | None:
        return None if self._is_its_own_reference else super().repeat_on_one_device(ranks, folder)

    def compare(self, ranks: Sequence[Trace], folder: Path) -> Attempt:
        cell = self._cell
        unbroken = [read_history(folder, cell, rank, resumed=False) for rank in range(cell.world_size)]
        if self._is_its_own_reference:
            attempt = resumed.against_itself(ranks, unbroken, cell)
        else:
            attempt = self._against_the_replay(ranks, folder)
        if self._resumed:
            attempt = resumed.with_samples(attempt, ranks, unbroken, cell)
        return self._with_evidence(attempt, unbroken)

    def read(self, folder: Path, rank: int) -> Trace:
        return read_history(folder, self._cell, rank, self._resumed)

    def judge(self, folder: Path) -> tuple[Attempt, str]:
        attempt, log = super().judge(folder)
        if attempt.verdict is not Verdict.MATCH:
            return attempt, log
        self._resumed = True
        attempt, later = super().judge(folder)
        if attempt.verdict in (Verdict.CRASH, Verdict.HANG):
            attempt = dataclasses.replace(attempt, reason=resumed.AFTER_THE_RESUME + attempt.reason)
        return attempt, log + later

    @property
    def _is_its_own_reference(self) -> bool:
        """PowerSGD sends an approximation, which no device can repeat."""
        return self._cell.comm_hook is CommHook.POWER_SGD


def _rounding_of_its_own(cell: Cell, traits: Traits) -> float:
    """How far honest ranks can be from the replay, where they round in a way that one device cannot repeat."""
    if cell.comm_hook is CommHook.FP16_COMPRESS:
        return parity.COMPRESSED_BOUND
    sums_otherwise = traits.uses_a_parameter_twice or cell.pipeline.splits_the_backward
    return parity.REUSED_UNIT_BOUND if cell.gathers_in_bf16 and sums_otherwise else 0.0


def _as_if_the_last_went_on(ranks: Sequence[Trace], observed: Observed) -> list[Trace]:
    """A rank that has joined trains nothing, and must end with the others' weights."""
    joined = observed.ranks[-1]
    trained = sum(map(bool, joined.backwards))
    *skipped, last = ranks[0].steps[trained:] or [None]
    if last is None:
        return list(ranks)
    steps = (*ranks[-1].steps[:trained], *skipped, dataclasses.replace(last, after=joined.weights))
    return [*ranks[:-1], Trace(steps)]


def _evidence(rank: ObservedRank) -> dict[str, object]:
    """For the results file. ``collectives`` has a list for each optimizer step, with a count for each backward."""
    wrapping, collectives = rank.wrapping, []
    for backwards in rank.backwards:
        collectives.append([backward.collectives for backward in backwards])
    switches = {name: wrapping.switches.get(name, False) for name, axis in AXES.items() if isinstance(axis, Switch)}
    evidence: dict[str, object] = {
        "dtypes": list(rank.dtypes),
        "world_size": wrapping.world_size,
        **switches,
        "sharded_units" if wrapping.sharded else "buckets": wrapping.parts,
        "mesh": list(wrapping.mesh),
        "comm_hook": wrapping.comm_hook,
        "optimizers": list(rank.optimizers),
        "compiled_graphs": rank.compiled_graphs,
        "checkpointing": rank.checkpointing,
        "loss_scale": rank.loss_scale,
        "collectives": collectives,
    }
    if rank.schedule:
        evidence["schedule"] = rank.schedule
    if rank.loader:
        evidence |= {"loader": rank.loader, "workers": rank.workers, "samples": list(map(list, rank.samples))}
    return evidence
