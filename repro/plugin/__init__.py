"""The pytest plugin: ``spawn``, and the matrix as tests. Load it with ``-p repro.plugin`` or ``pytest_plugins``."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from ..core.errors import BadInput, CannotRun, unknown
from ..core.outcome import Attempt, Outcome, Verdict
from ..launch import spawn as spawning
from ..launch.devices import BACKENDS
from ..launch.launcher import Launcher
from ..launch.preflight import preflight
from ..launch.spawn import RankError, RankTimeout
from . import keywords, summary
from .keywords import CellParameter

__all__ = ["RankError", "RankTimeout", "cells", "prove", "spawn"]

_EXPECTATIONS = ("catalogue", "match")


def pytest_configure(config: pytest.Config) -> None:
    for hooks in (keywords, summary):
        config.pluginmanager.register(hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    group, preload = parser.getgroup("ddp-repro"), "modules to import once, before the ranks are forked"
    group.addoption(
        "--ddp-backend", choices=BACKENDS, default="auto", help="backend of the ranks (auto: nccl with GPUs, else gloo)"
    )
    group.addoption("--ddp-preload", action="append", default=[], metavar="MODULE[,MODULE]", help=preload)
    parser.addini("ddp_preload", preload, type="args")


@pytest.fixture(scope="session")
def _ddp_launcher(pytestconfig: pytest.Config) -> Iterator[Launcher]:
    def warn(message: str) -> None:
        warnings.warn(pytest.PytestWarning(message), stacklevel=1)

    named = [*pytestconfig.getini("ddp_preload"), *pytestconfig.getoption("--ddp-preload")]
    with Launcher(pytestconfig.getoption("--ddp-backend"), notify=warn) as launcher:
        if named and (problem := _preload(launcher, " ".join(named).replace(",", " ").split())):
            pytest.fail(problem, pytrace=False)
        yield launcher


def _preload(launcher: Launcher, modules: Sequence[str]) -> str:
    """What went wrong, or the empty string."""
    try:
        launcher.preload(modules)
    except CannotRun as error:
        return f"--ddp-preload failed. Check each name, and set the variables that it reads at import.\n{error}"
    return ""


@pytest.fixture(scope="session")
def spawn(_ddp_launcher: Launcher) -> Callable[..., list[Any]]:
    """``spawn(function, *args, world_size=2, timeout=120, backend=None)``: each fresh rank's return value."""
    return functools.partial(spawning.spawn, _ddp_launcher)


def cells(
    matrix: str | os.PathLike[str] | None = None, suite: str | None = None, only: Sequence[str] = ()
) -> list[Any]:
    """The cells of a suite, for ``pytest.mark.parametrize``. A relative path starts beside the calling file."""
    from ..matrix.suites import load_suite

    here = Path(sys._getframe(1).f_globals.get("__file__", "tests")).resolve().parent
    path = None if matrix is None else here / matrix
    folders = (path.parent, here) if path else (here,)
    chosen = load_suite(path, suite).cells([only] if isinstance(only, str) else only)
    return [pytest.param(CellParameter(cell, folders), id=cell.id) for cell in chosen]


@pytest.fixture(scope="session")
def prove(_ddp_launcher: Launcher, pytestconfig: pytest.Config) -> Callable[..., None]:
    """``prove(cell, expect="catalogue")``: run one of ``cells()``, and fail the test unless it ends as expected."""
    from ..matrix.prover import Prover

    preflight(_ddp_launcher)
    prover_for = functools.cache(functools.partial(Prover, _ddp_launcher))

    def prove(placed: CellParameter, expect: str = "catalogue") -> None:
        __tracebackhide__ = True
        if not isinstance(placed, CellParameter):
            raise BadInput(
                f"prove takes one cell, and got a {type(placed).__name__}. "
                'Give it the argument of a test that has @pytest.mark.parametrize("cell", cells(...)).'
            )
        if expect not in _EXPECTATIONS:
            raise BadInput(unknown("expectation", expect, _EXPECTATIONS))
        prover = prover_for(placed.folders)
        prediction = prover.predict(placed.cell)
        if prediction.verdict is Verdict.UNSUPPORTED:
            pytest.skip(prediction.reason)
        if expect == "match":
            _require_match(prover.attempt(placed.cell), prediction.bug)
            return
        outcome = prover.prove(placed.cell)
        _require_prediction(outcome)
        if outcome.fixed:
            summary.note_fixed_cell(pytestconfig, outcome)

    return prove


def _require_match(attempt: Attempt, expected_bug: str | None) -> None:
    __tracebackhide__ = True
    if attempt.verdict is not Verdict.MATCH:
        _fail(f"the catalogue expects {expected_bug}" if expected_bug else "expected match", attempt)


def _require_prediction(outcome: Outcome) -> None:
    __tracebackhide__ = True
    if not outcome.as_expected:
        _fail(outcome.surprise, outcome.final)
    if outcome.final.verdict is not Verdict.MATCH:  # it trains wrongly, so it is no pass
        pytest.xfail(f"{outcome.final.verdict}: no fix cures {outcome.bug}. See: ddp-repro bugs {outcome.bug}")


def _fail(headline: str, attempt: Attempt) -> None:
    first = attempt.failures[0].traceback if attempt.failures else ""
    pytest.fail(f"{attempt.verdict} ({headline}): {attempt.reason}\n{first}", pytrace=False)
