"""One cell, from prediction to outcome."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import parity
from ..catalogue import prediction as catalogue
from ..cell import Cell, Checkpointing, Optimization, Precision, Traits
from ..errors import BadInput, CannotRun
from ..launch.inside.job import Named
from ..launch.launcher import DEFAULT_TIMEOUT, Launch, Launcher
from ..outcome import Attempt, Fixed, Outcome, Prediction, Verdict
from ..trace import Trace, read_trace
from ..training import drivers
from ..training.drivers import driver, release
from . import evidence, repeatability

_JOBS = f"{__name__.partition('.')[0]}.training.jobs"
_BERT = "transformers.models.bert.modeling_bert"
# Loading a pretrained model can take far longer than training it for a few steps.
_OWN_WORKLOAD_TIMEOUT = 900.0
_SHARED_REFERENCES = 32


class Prover:
    """``folders`` are searched for a user's workload module. Several threads may prove cells at once."""

    def __init__(self, launcher: Launcher, folders: Sequence[Path] = (), timeout: float | None = None) -> None:
        self._launcher, self._timeout = launcher, timeout
        self._folders = tuple(map(str, folders))  # not resolved: each node of a cluster has its own current folder
        self._traits: dict[str, Traits] = {}
        self._references: dict[object, dict[str, bytes]] = {}

    def prove(self, cell: Cell) -> Outcome:
        environment, expected = self._launcher.environment, self.predict(cell)
        outcome = functools.partial(Outcome, cell, expected, backend=environment.backend, device=environment.device)
        if expected.verdict is Verdict.UNSUPPORTED:
            return outcome(Attempt(Verdict.UNSUPPORTED, expected.reason))
        attempt, traits = self.attempt(cell), self.traits(cell)
        bug = catalogue.explanation(attempt, cell, traits, environment)
        fix_ids = catalogue.cure(bug, cell, traits, environment) if bug else ()
        fixed = Fixed(fix_ids, self.attempt(cell, fix_ids)) if fix_ids else None
        surprise = catalogue.surprise(expected, attempt, bug, fixed.attempt if fixed else None)
        return outcome(attempt, bug=bug, fixed=fixed, surprise=surprise)

    def predict(self, cell: Cell) -> Prediction:
        """Raises ``BadInput`` if the workload's factory fails."""
        reason = self._stack_lacks(cell) or _workload_lacks(cell, self.traits(cell))
        if reason:
            return Prediction(Verdict.UNSUPPORTED, reason=reason)
        self._preload(cell)
        return catalogue.predict(cell, self.traits(cell), self._launcher.environment)

    def traits(self, cell: Cell) -> Traits:
        if cell.workload not in self._traits:
            self._launcher.preload([_JOBS, _BERT] if cell.workload == "bert" else [_JOBS])
            launch = self._alone(cell, "survey_workload", cell.workload, self._folders)
            if launch.failures:
                first = launch.failures[0]
                where = "" if first.type == "WorkloadError" else f"\n{first.traceback.rstrip()}"
                text = first.message if first.type == "WorkloadError" else first.text
                error = BadInput if cell.has_own_workload else CannotRun
                raise error(f"the workload {cell.workload} fails on one device: {text}{where}")
            self._traits[cell.workload], libraries = launch.values()[0]
            self._launcher.preload(optional=libraries)
        return self._traits[cell.workload]

    def attempt(self, cell: Cell, fix_ids: Sequence[str] = (), prepare: Callable[[], None] | None = None) -> Attempt:
        """Train the cell once and judge it. Each rank applies the fixes, then calls ``prepare``."""
        self._preload(cell)
        started = time.monotonic()
        with self._launcher.folder() as folder:
            call = Named(f"{_JOBS}:train_cell"), cell, self._folders, tuple(fix_ids), prepare
            launch = self._launcher.run(*call, world_size=cell.world_size, timeout=self._limit(cell), folder=folder)
            attempt = launch.failed() or self._judge(catalogue.with_fixes(cell, fix_ids), folder)
        return dataclasses.replace(attempt, seconds=time.monotonic() - started)

    def _preload(self, cell: Cell) -> None:
        libraries = driver(cell.framework).imports(self._launcher.environment)
        self._launcher.preload([_JOBS, f"{drivers.__name__}.{cell.framework}", *libraries])

    def _stack_lacks(self, cell: Cell) -> str:
        environment = self._launcher.environment
        if release(environment.torch) < (1, 11):
            return f"the matrix needs torch 1.11 or later, and this is {environment.torch}"
        if cell.precision is Precision.FP16 and environment.device == "cpu" and release(environment.torch) < (2, 3):
            return f"a gradient scaler on CPU needs torch 2.3 or later, and this is {environment.torch}"
        if cell.workload == "bert" and not environment.transformers:
            return "transformers is not installed (pip install transformers)"
        return driver(cell.framework).unsupported(cell, environment)

    def _limit(self, cell: Cell) -> float:
        return self._timeout or (_OWN_WORKLOAD_TIMEOUT if cell.has_own_workload else DEFAULT_TIMEOUT)

    def _alone(self, cell: Cell, function: str, *args: object, folder: Path | None = None) -> Launch:
        job = Named(f"{_JOBS}:{function}")
        return self._launcher.run(job, *args, world_size=1, group=False, timeout=self._limit(cell), folder=folder)

    def _replay(self, cell: Cell, recorded: Trace, folder: Path) -> Attempt | None:
        """Put the reference's traces in the folder. Returns its crash or hang, if any."""
        if cell.has_own_workload:
            launches = (self._alone(cell, "replay_cell", cell, self._folders, n, folder=folder) for n in (False, True))
            return next(filter(None, map(Launch.failed, launches)), None)
        # The key is all that the reference reads, bit for bit, so sharing it takes nothing from the proof.
        read = tuple(
            (
                step.loss_scale,
                step.skipped,
                *((n, t and t.digest) for n, t in (*step.before.items(), *step.gradients.items())),
            )
            for step in recorded.steps
        )
        key = cell.workload, cell.precision, cell.accumulate_grad_batches, cell.world_size, read
        files = self._references.pop(key, None)
        if files is None:
            failed = self._alone(cell, "replay_cell", cell, self._folders, False, folder=folder).failed()
            if failed:
                return failed
            files = {p.name: p.read_bytes() for name in ("replay", "large_batch") for p in folder.glob(f"{name}.*")}
        else:
            for name, data in files.items():
                (folder / name).write_bytes(data)
        self._references[key] = files
        for oldest in list(self._references)[:-_SHARED_REFERENCES]:
            self._references.pop(oldest, None)
        return None

    def _judge(self, cell: Cell, folder: Path) -> Attempt:
        ranks = [read_trace(folder, f"rank{rank}") for rank in range(cell.world_size)]
        failed = self._replay(cell, ranks[0], folder)
        if failed:
            reason = f"the replay on one device failed: {failed.failures[0].text}"
            return Attempt(Verdict.INCONCLUSIVE, reason, failures=failed.failures)
        replay, large_batch, excuse = read_trace(folder, "replay"), read_trace(folder, "large_batch"), ""
        if cell.has_own_workload:
            reason = repeatability.not_repeatable(ranks, replay, read_trace(folder, "again"))
            if reason:
                return Attempt(Verdict.INCONCLUSIVE, reason)
            excuse = repeatability.no_large_batch(replay, large_batch, cell.precision)
        attempt = parity.judge(ranks, replay, None if excuse else large_batch, cell.precision)
        notes = (f"not compared with one large batch: {excuse}",) if excuse else ()
        attempt = dataclasses.replace(attempt, evidence=evidence.gather(ranks[0]), notes=notes)
        missing = evidence.missing(cell, ranks) if attempt.verdict is Verdict.MATCH else ""
        if missing:
            reason = f"the gradients match, but a setting did not take effect: {missing}"
            return dataclasses.replace(attempt, verdict=Verdict.INCONCLUSIVE, reason=reason)
        return attempt


def _workload_lacks(cell: Cell, traits: Traits) -> str:
    if traits.backwards > 1 and cell.optimization is Optimization.AUTOMATIC:
        return f"{cell.workload} runs {traits.backwards} backwards a step, which needs manual optimization"
    if cell.checkpointing is not Checkpointing.NONE and not traits.can_checkpoint:
        return f"the model of {cell.workload} has no gradient_checkpointing_enable(options) method"
    return ""
