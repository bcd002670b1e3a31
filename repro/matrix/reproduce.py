"""Runs a bug's script or example cell on real ranks, and judges each variant against one device and the catalogue."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from .. import catalogue, reproductions
from ..catalogue import Bug
from ..catalogue.entry import Affected
from ..catalogue.prediction import cure, shows, signed_bug
from ..catalogue.prediction import surprise as surprise_at
from ..core import parity
from ..core.errors import BadInput, CannotRun
from ..core.outcome import Attempt, Environment, Prediction, Verdict
from ..core.trace import Trace, read_trace
from ..fixes import FixRefused
from ..launch.inside.job import Named
from ..launch.launcher import DEFAULT_TIMEOUT, Launch, Launcher
from ..launch.preflight import preflight
from ..reproductions import Script, Variant
from .choices import one_cell
from .experiment import Experiment, Observation
from .prover import Prover

_INSIDE = ".matrix.training.reproduction"
# A script that needs "lightning" takes whichever of these is installed, in this order.
_LIGHTNING = {"lightning": "lightning.pytorch", "pytorch-lightning": "pytorch_lightning"}


@dataclass(frozen=True)
class VariantOutcome:
    """One variant's result. ``bug`` explains what was seen; ``surprise`` says how that differs from the prediction."""

    variant: Variant
    prediction: Prediction
    attempt: Attempt
    fixes: tuple[str, ...] = ()
    bug: str | None = None
    warned: bool = False
    surprise: str = ""
    log: str = ""


@dataclass(frozen=True)
class Reproduced:
    """``attempt``, ``bug`` and ``log`` are those of the first variant, which is the report's own.

    ``unfixed`` is that variant without the fix, where a fix was applied to a stack that may not need it.
    """

    environment: Environment
    script: Script
    outcomes: tuple[VariantOutcome, ...]
    unfixed: VariantOutcome | None = None

    @property
    def attempt(self) -> Attempt:
        return self.outcomes[0].attempt

    @property
    def bug(self) -> str | None:
        return self.outcomes[0].bug

    @property
    def log(self) -> str:
        return self.outcomes[0].log

    @property
    def as_expected(self) -> bool:
        return not any(outcome.surprise for outcome in self.outcomes)


def script_of(bug: Bug) -> Script:
    """An example cell counts as a script with one variant and no file. Raises ``BadInput`` if the bug has neither."""
    if not bug.example:
        return reproductions.script(bug.id)
    variant = Variant("example", bug.symptom, bug.trigger, bug.id, needs=("torch",))
    return Script(Path(), one_cell(bug.example_filters).world_size, (variant,))


def requirements(bug: Bug) -> tuple[str, ...]:
    """What the first variant needs installed. ``pytorch-lightning`` can stand for ``lightning``."""
    script = script_of(bug)
    return (*(script.pins or (Requirement(need).name for need in script.variants[0].needs)), "numpy")


def reproduce(
    bug: Bug,
    *,
    fix: bool = False,
    python: Path | None = None,
    backend: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    first_variant_only: bool = False,
    launcher: Launcher | None = None,
    progress: Callable[[Variant], None] = lambda variant: None,
) -> Reproduced:
    """Run the variants on the stack of ``python``, or on that of a ``launcher`` that the caller keeps.

    Raises ``CannotRun`` if the stack is broken. A stack that cannot express a variant gives ``unsupported``.
    """
    script = script_of(bug)
    if fix and not bug.fix:
        raise BadInput(f"{bug.id} has no fix. Run it without --fix; `ddp-repro bugs {bug.id}` gives advice.")
    with contextlib.ExitStack() as stack:
        launcher = launcher or stack.enter_context(Launcher(backend, python))
        preflight(launcher, script.world_size)
        outcomes = []
        for variant in script.variants[:1] if first_variant_only else script.variants:
            progress(variant)
            if bug.example:
                outcomes.append(_example_outcome(Prover(launcher, timeout=timeout), bug, script, fix))
                continue
            # A workaround can lead into another bug, whose fix it then needs too.
            fixes = tuple(dict.fromkeys((bug.id, variant.bug))) if fix else ()
            outcomes.append(VariantExperiment(launcher, script, variant, fixes, timeout).outcome())
        environment, unfixed = launcher.environment, None
        may_be_gone = environment.origins or not bug.affects(environment)
        if fix and may_be_gone and outcomes[0].attempt.verdict is Verdict.MATCH:
            unfixed = reproduce(bug, timeout=timeout, first_variant_only=True, launcher=launcher).outcomes[0]
        return Reproduced(environment, script, tuple(outcomes), unfixed)


def _outcome(script: Script, variant: Variant, fixes: tuple[str, ...], seen: Observation) -> VariantOutcome:
    """Holds what was seen against what was predicted. Raises ``CannotRun`` if a fix refused the job."""
    attempt = seen.attempt
    if attempt.verdict is Verdict.UNSUPPORTED:
        return VariantOutcome(variant, seen.prediction, attempt)
    if attempt.failures and attempt.failures[0].type == FixRefused.__name__:
        raise CannotRun(attempt.failures[0].message)
    if script.note:
        attempt = dataclasses.replace(attempt, notes=(script.note,))
    warned = bool(script.warning) and script.warning in seen.log
    outcome = VariantOutcome(variant, seen.prediction, attempt, fixes, seen.bug, warned, log=seen.log)
    return dataclasses.replace(outcome, surprise=surprise(outcome))


def _example_outcome(prover: Prover, bug: Bug, script: Script, fix: bool) -> VariantOutcome:
    cell, (variant,) = one_cell(bug.example_filters), script.variants
    prediction = prover.predict(cell)
    if prediction.verdict is Verdict.UNSUPPORTED:
        return VariantOutcome(variant, prediction, Attempt(Verdict.UNSUPPORTED, prediction.reason))
    fixes = (cure(bug.id, cell, prover.traits(cell), prover.launcher.environment) or (bug.id,)) if fix else ()
    attempt = prover.attempt(cell, fixes)
    # By what was seen alone, as for a script.
    seen = bug.id if shows(bug, attempt) else None
    log = attempt.failures[0].traceback if attempt.failures else ""
    expected = Prediction(Verdict.MATCH) if fix else prediction
    return _outcome(script, variant, fixes, Observation(expected, attempt, seen, log))


def _installed(package: str, environment: Environment) -> str:
    """The name under which a needed package is installed."""
    return "pytorch-lightning" if package == "lightning" and not environment.lightning else package


def _satisfied(requirement: str, environment: Environment) -> bool:
    need = Requirement(requirement)
    version = environment.version(_installed(need.name, environment))
    return version is not None and Affected(need.name, str(need.specifier)).covers(version)


def _unmet(launcher: Launcher, needs: Sequence[str]) -> str:
    """Why this stack cannot express a variant, or the empty string."""
    environment = launcher.environment
    for need in needs:
        package = _installed(Requirement(need).name, environment)
        if hasattr(environment, package.replace("-", "_")):
            met, version = _satisfied(need, environment), environment.version(package)
        else:
            launch = launcher.run(Named(f"{_INSIDE}:importable"), package, world_size=1, backend="gloo", group=False)
            if launch.failures:
                raise CannotRun(f"cannot look for {package}: {launch.failures[0].text}")
            met, version = launch.values()[0], None
        if not met:
            return f"needs {need}, " + (f"and this stack has {version}" if version else "which is not installed")
    return ""


def predict(variant: Variant, environment: Environment, fixed: bool) -> Prediction:
    """The verdict of a variant that the stack can express."""
    present = _satisfied(variant.on, environment) if variant.on else catalogue.find(variant.bug).affects(environment)
    if fixed or not present or variant.expect is Verdict.MATCH:
        return Prediction(Verdict.MATCH)
    return Prediction(variant.expect, variant.bug)


class VariantExperiment(Experiment):
    def __init__(
        self, launcher: Launcher, script: Script, variant: Variant, fixes: Sequence[str], timeout: float
    ) -> None:
        super().__init__(launcher, fixes)
        self._script, self._variant, self._timeout = script, variant, timeout

    def outcome(self) -> VariantOutcome:
        return _outcome(self._script, self._variant, self.fixes, self.run())

    def predict(self) -> Prediction:
        if unmet := _unmet(self.launcher, self._variant.needs):
            return Prediction(Verdict.UNSUPPORTED, reason=unmet)
        if not self._script.pins:  # such a script prepares its own imports
            self._preload()
        return predict(self._variant, self.launcher.environment, bool(self.fixes))

    def _preload(self) -> None:
        for need in self._variant.needs:
            package = _installed(Requirement(need).name, self.launcher.environment)
            if package in _LIGHTNING:
                self.launcher.preload([_LIGHTNING[package]])

    def _launch(self, job: str, *args: object, **options: Any) -> Launch:
        call = self._script.module, self._variant.name, *args
        return self.launcher.run(Named(f"{_INSIDE}:{job}"), *call, timeout=self._timeout, **options)

    def train(self, folder: Path) -> Launch:
        return self._launch("train", self.fixes, world_size=self._script.world_size, folder=folder)

    def repeat_on_one_device(self, ranks: Sequence[Trace], folder: Path) -> Launch | None:
        launch = self._launch("reference", world_size=1, group=False, folder=folder)
        return launch if launch.failures else None

    def compare(self, ranks: Sequence[Trace], folder: Path) -> Attempt:
        steps = list(ranks[-1].steps)
        for missed in self._script.missed_steps:  # the first rank stands in, so that later steps line up
            steps[missed:missed] = ranks[0].steps[missed : missed + 1]
        last = dataclasses.replace(ranks[-1], steps=tuple(steps))
        return parity.judge([*ranks[:-1], last], read_trace(folder, "reference"))

    def explain(self, attempt: Attempt) -> str | None:
        """By what was seen alone, whatever the catalogue says of this release: a bisect relies on that."""
        bug = self._variant.bug
        if attempt.verdict not in (Verdict.CRASH, Verdict.HANG):
            return bug if attempt.verdict is self._variant.expect is Verdict.MISMATCH else None
        return signed_bug(attempt.failures[0], [catalogue.find(bug)])


def surprise(outcome: VariantOutcome) -> str:
    """How an outcome differs from its prediction, or the empty string."""
    if difference := surprise_at(outcome.prediction, outcome.attempt, outcome.bug, None):
        return difference
    if outcome.fixes and outcome.warned:
        return "the misleading warning is still printed"
    if outcome.variant.warns and not outcome.fixes and not outcome.warned:
        return "expected the misleading warning, and saw none"
    return ""
