"""One cell, from prediction to outcome."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..catalogue import prediction as catalogue
from ..core import parity
from ..core.axes import Switch
from ..core.cell import AXES, Cell, CommHook, Precision, Strategy, Traits
from ..core.errors import BadInput, CannotRun
from ..core.observed import Observed, ObservedRank
from ..core.outcome import Attempt, Fixed, Outcome, Prediction, Verdict
from ..core.trace import Trace, read_trace
from ..launch.inside.job import Named
from ..launch.launcher import DEFAULT_TIMEOUT, Launch, Launcher
from . import repeatability, replays, resumed, support
from .experiment import Experiment
from .projecting import projection_of
from .training import drivers
from .training.drivers import features
from .training.histories import read_history

_JOBS = f"{__package__}.training.jobs"
_BERT = "transformers.models.bert.modeling_bert"
# Loading a pretrained model can take far longer than training it for a few steps.
_OWN_WORKLOAD_TIMEOUT = 900.0

Prepare = Callable[[], None]


class Prover:
    """``folders`` are searched for a user's workload module. Several threads may prove cells at once."""

    def __init__(self, launcher: Launcher, folders: Sequence[Path] = (), timeout: float | None = None) -> None:
        self.launcher, self._timeout = launcher, timeout
        self.folders = tuple(map(str, folders))  # not resolved: each node of a cluster has its own current folder
        self.replays = replays.SharedReplays()
        self._traits: dict[tuple[str, bool], Traits] = {}

    def prove(self, cell: Cell, prepare: Prepare | None = None) -> Outcome:
        """Run the cell, and again with its fixes if a known bug strikes it."""
        environment = self.launcher.environment
        seen = self._experiment(cell, (), prepare).run()
        fix_ids = catalogue.cure(seen.bug, cell, self.traits(cell), environment) if seen.bug else ()
        fixed = Fixed(fix_ids, self.attempt(cell, fix_ids, prepare)) if fix_ids else None
        surprise = catalogue.surprise(seen.prediction, seen.attempt, seen.bug, fixed.attempt if fixed else None)
        hidden = catalogue.hidden_behind(seen.bug, cell, self.traits(cell), environment) if seen.bug else ()
        where = environment.backend, environment.device
        return Outcome(cell, seen.prediction, seen.attempt, *where, seen.bug, fixed, surprise, hidden)

    def attempt(self, cell: Cell, fix_ids: Sequence[str] = (), prepare: Prepare | None = None) -> Attempt:
        """Train the cell once and judge it. Each rank applies the fixes, then calls ``prepare``."""
        self._preload(cell)
        return self._experiment(cell, fix_ids, prepare).attempt()[0]

    def predict(self, cell: Cell) -> Prediction:
        """Raises ``BadInput`` if the workload's factory fails."""
        environment = self.launcher.environment
        reason = support.stack_lacks(cell, environment)
        if cell.resumes and self.launcher.nodes > 1:
            reason = reason or "a resume needs a folder that all ranks share, so it runs on one machine only"
        reason = reason or support.workload_lacks(cell, self.traits(cell), environment)
        if reason:
            return Prediction(Verdict.UNSUPPORTED, reason=reason)
        self._preload(cell)
        return catalogue.predict(cell, self.traits(cell), environment)

    def traits(self, cell: Cell) -> Traits:
        model = cell.workload, cell.is_a_pipeline
        if model not in self._traits:
            self._traits[model] = self._survey(cell)
        return self._traits[model]

    def launch(self, cell: Cell, job: str, *args: object, **options: Any) -> Launch:
        timeout = self._timeout or (_OWN_WORKLOAD_TIMEOUT if cell.has_own_workload else DEFAULT_TIMEOUT)
        small = not cell.has_own_workload
        return self.launcher.run(Named(f"{_JOBS}:{job}"), *args, timeout=timeout, small=small, **options)

    def _experiment(self, cell: Cell, fix_ids: Sequence[str], prepare: Prepare | None) -> Experiment:
        return (_ResumeExperiment if cell.resumes else _CellExperiment)(self, cell, fix_ids, prepare)

    def _survey(self, cell: Cell) -> Traits:
        self.launcher.preload([_JOBS, _BERT] if cell.workload == "bert" else [_JOBS])
        launch = self.launch(cell, "survey_workload", cell, self.folders, world_size=1, group=False)
        if launch.failures:
            first = launch.failures[0]
            said = first.message if first.type == "WorkloadError" else f"{first.text}\n{first.traceback.rstrip()}"
            error = BadInput if cell.has_own_workload else CannotRun
            raise error(f"the workload {cell.workload} fails on one device: {said}")
        traits, libraries = launch.values()[0]
        self.launcher.preload(optional=libraries)
        return traits

    def _preload(self, cell: Cell) -> None:
        libraries = drivers.driver(cell.framework).imports(self.launcher.environment)
        self.launcher.preload([_JOBS, f"{drivers.__name__}.{cell.framework}", *libraries, *features.imports(cell)])


class _CellExperiment(Experiment):
    def __init__(self, prover: Prover, cell: Cell, fixes: Sequence[str], prepare: Prepare | None) -> None:
        super().__init__(prover.launcher, fixes)
        self._prover, self._cell, self._prepare = prover, cell, prepare
        self._resumed = False  # whether the run at hand is the one that loads a save

    def predict(self) -> Prediction:
        return self._prover.predict(self._cell)

    def train(self, folder: Path) -> Launch:
        call = "train_cell", self._cell, self._prover.folders, self.fixes, self._prepare, self._resumed
        return self._prover.launch(self._cell, *call, world_size=self._cell.world_size, folder=folder)

    def repeat_alone(self, ranks: Sequence[Trace], folder: Path) -> Launch | None:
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


class _ResumeExperiment(_CellExperiment):
    """First the run that saves, as any other cell. If that matches, the run that loads, in the same folder."""

    def repeat_alone(self, ranks: Sequence[Trace], folder: Path) -> Launch | None:
        return None if self._is_its_own_reference else super().repeat_alone(ranks, folder)

    def compare(self, ranks: Sequence[Trace], folder: Path) -> Attempt:
        cell = self._cell
        unbroken = [read_history(folder, cell, rank, resumed=False) for rank in range(cell.world_size)]
        if self._is_its_own_reference:
            attempt = resumed.against_itself(ranks, unbroken, cell)
        else:
            attempt = self._against_the_replay(ranks, folder)
        if self._resumed:
            attempt = resumed.with_samples(attempt, ranks, unbroken, cell)
        return self._with_evidence(attempt, ranks if not self._resumed else unbroken)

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
    sharded_in_bf16 = cell.strategy is not Strategy.DDP and cell.precision is Precision.BF16
    return parity.REUSED_UNIT_BOUND if sharded_in_bf16 and traits.uses_a_parameter_twice else 0.0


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
    return {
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
        **({"schedule": rank.schedule} if rank.schedule else {}),
        **(
            {"loader": rank.loader, "workers": rank.workers, "samples": list(map(list, rank.samples))}
            if rank.loader
            else {}
        ),
    }
