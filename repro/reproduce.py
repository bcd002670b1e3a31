"""Runs a bug's standalone script on real ranks, and judges each variant against one device and the catalogue."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from . import catalogue, parity, reproductions
from .catalogue import Bug
from .catalogue.entry import Affected
from .catalogue.prediction import surprise as surprise_at
from .errors import BadInput, CannotRun
from .launch.inside.job import Named
from .launch.launcher import DEFAULT_TIMEOUT, Launcher
from .outcome import Attempt, Environment, Prediction, Verdict
from .reproductions import Script, Variant
from .trace import read_trace

_INSIDE = ".training.reproduction"
# A script that needs "lightning" takes whichever of these is installed, in this order.
_LIGHTNING = {"lightning": "lightning.pytorch", "pytorch-lightning": "pytorch_lightning"}


@dataclass(frozen=True)
class Trial:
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
    """``attempt``, ``bug`` and ``log`` are those of the first variant, which is the report's own."""

    environment: Environment
    script: Script
    trials: tuple[Trial, ...]

    @property
    def attempt(self) -> Attempt:
        return self.trials[0].attempt

    @property
    def bug(self) -> str | None:
        return self.trials[0].bug

    @property
    def log(self) -> str:
        return self.trials[0].log

    @property
    def as_expected(self) -> bool:
        return not any(trial.surprise for trial in self.trials)


def requirements(bug: Bug) -> tuple[str, ...]:
    """What the first variant needs installed. ``pytorch-lightning`` can stand for ``lightning``."""
    script = reproductions.script(bug.id)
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
    script = reproductions.script(bug.id)
    if fix and not bug.fix:
        raise BadInput(f"{bug.id} has no fix. Run it without --fix; `ddp-repro bugs {bug.id}` gives advice.")
    with contextlib.ExitStack() as stack:
        launcher = launcher or stack.enter_context(Launcher(backend, python))
        trials = []
        for variant in script.variants[:1] if first_variant_only else script.variants:
            progress(variant)
            # A workaround can lead into another bug, whose fix it then needs too.
            fixes = tuple(dict.fromkeys((bug.id, variant.bug))) if fix else ()
            trials.append(_try(launcher, script, variant, fixes, timeout))
        return Reproduced(launcher.environment, script, tuple(trials))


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


def _try(launcher: Launcher, script: Script, variant: Variant, fixes: tuple[str, ...], timeout: float) -> Trial:
    unmet = _unmet(launcher, variant.needs)
    if unmet:
        return Trial(variant, Prediction(Verdict.UNSUPPORTED, reason=unmet), Attempt(Verdict.UNSUPPORTED, unmet))
    prediction = predict(variant, launcher.environment, bool(fixes))
    if not script.pins:  # such a script prepares its own imports
        packages = (_installed(Requirement(need).name, launcher.environment) for need in variant.needs)
        launcher.preload(_LIGHTNING[package] for package in packages if package in _LIGHTNING)
    started = time.monotonic()
    attempt, log = _attempt(launcher, script, variant, fixes, timeout)
    notes = (script.note,) if script.note else ()
    attempt = dataclasses.replace(attempt, notes=notes, seconds=time.monotonic() - started)
    warned = bool(script.warning) and script.warning in log
    trial = Trial(variant, prediction, attempt, fixes, _explained_by(variant, attempt), warned, log=log)
    return dataclasses.replace(trial, surprise=surprise(trial))


def _attempt(
    launcher: Launcher, script: Script, variant: Variant, fixes: tuple[str, ...], timeout: float
) -> tuple[Attempt, str]:
    with launcher.folder() as folder:
        train, reference = Named(f"{_INSIDE}:train"), Named(f"{_INSIDE}:reference")
        call = (script.module, variant.name)
        ranks = launcher.run(train, *call, fixes, world_size=script.world_size, timeout=timeout, folder=folder)
        if failed := ranks.failed():
            first = failed.failures[0]
            if first.type == "FixRefused":
                raise CannotRun(first.message)
            return failed, ranks.log + (first.traceback or first.text)
        single = launcher.run(reference, *call, world_size=1, timeout=timeout, folder=folder, group=False)
        if single.failures:
            reason = f"the run on one device failed: {single.failures[0].text}"
            return Attempt(Verdict.INCONCLUSIVE, reason), ranks.log + single.failures[0].traceback
        traces = [read_trace(folder, f"rank{rank}") for rank in range(script.world_size)]
        return parity.judge(traces, read_trace(folder, "reference")), ranks.log


def _explained_by(variant: Variant, attempt: Attempt) -> str | None:
    """By what was seen alone, whatever the catalogue says of this release: a bisect relies on that."""
    if attempt.failures:
        first = attempt.failures[0]
        if catalogue.find(variant.bug).signed(first.text):
            return variant.bug
        return next((bug.id for bug in catalogue.candidates(first.text, first.traceback)), None)
    return variant.bug if attempt.verdict is variant.expect is Verdict.MISMATCH else None


def surprise(trial: Trial) -> str:
    """How a trial differs from its prediction, or the empty string."""
    if difference := surprise_at(trial.prediction, trial.attempt, trial.bug, None):
        return difference
    if trial.fixes and trial.warned:
        return "the misleading warning is still printed"
    if trial.variant.warns and not trial.fixes and not trial.warned:
        return "expected the misleading warning, and saw none"
    return ""
