"""One cell, from prediction to outcome."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..catalogue import prediction as catalogue
from ..core.cell import Cell
from ..core.errors import BadInput, CannotRun
from ..core.outcome import Attempt, Fixed, Outcome, Prediction, Verdict
from ..core.traits import Traits
from ..launch.inside.job import Named
from ..launch.launcher import DEFAULT_TIMEOUT, Launch, Launcher
from . import replays, support
from .cell_experiments import CellExperiment, Prepare, ResumeExperiment
from .experiment import Experiment
from .training import drivers
from .training.drivers import features

_JOBS = f"{__package__}.training.jobs"
_BERT = "transformers.models.bert.modeling_bert"
# Loading a pretrained model can take far longer than training it for a few steps.
_OWN_WORKLOAD_TIMEOUT = 900.0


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
            self._traits[model] = self._measure_traits(cell)
        return self._traits[model]

    def launch(self, cell: Cell, job: str, *args: object, **options: Any) -> Launch:
        timeout = self._timeout or (_OWN_WORKLOAD_TIMEOUT if cell.has_own_workload else DEFAULT_TIMEOUT)
        small = not cell.has_own_workload
        return self.launcher.run(Named(f"{_JOBS}:{job}"), *args, timeout=timeout, small=small, **options)

    def _experiment(self, cell: Cell, fix_ids: Sequence[str], prepare: Prepare | None) -> Experiment:
        return (ResumeExperiment if cell.resumes else CellExperiment)(self, cell, fix_ids, prepare)

    def _measure_traits(self, cell: Cell) -> Traits:
        self.launcher.preload([_JOBS, _BERT] if cell.workload == "bert" else [_JOBS])
        launch = self.launch(cell, "measure_workload", cell, self.folders, world_size=1, group=False)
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
