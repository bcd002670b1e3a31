"""The pytest front: ``spawn``, and the matrix as tests. Load it with ``-p repro.plugin`` or ``pytest_plugins``."""

from __future__ import annotations

import functools
import os
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from . import catalogue
from .core.cell import AXES, Cell
from .core.errors import BadInput, CannotRun, unknown
from .core.outcome import Attempt, Outcome, Verdict
from .core.text import labelled
from .launch import spawn as spawning
from .launch.devices import BACKENDS
from .launch.launcher import Launcher
from .launch.preflight import preflight
from .launch.spawn import RankError, RankTimeout

if TYPE_CHECKING:
    pass

__all__ = ["RankError", "RankTimeout", "cells", "prove", "spawn"]

_EXPECTATIONS = ("catalogue", "match")
# The cells that matched only with a fix, until the report of the running test takes them.
_FIXED_CELLS = pytest.StashKey[list[Outcome]]()
# A test's property for each such cell: its bug, its verdict without a fix, and the ids of the fixes.
_FIXED_PROPERTY = "ddp_repro_fixed"
# The shorter names that tests and bug ids give to an axis, unless what follows turns it off, as in "accumulate1".
_SHORT_NAMES = {
    "accumulate_grad_batches": r"accumulat(?![a-z]*=?1(?!\d))",
    "checkpointing": r"(checkpointed|checkpoint_ready_twice|(ckpt|checkpoint)_(non_)?reentrant)(?!=false)",
    "find_unused_parameters": r"(find_unused(?!_param)|unused_parameters)(?!=false)",
    "gradient_as_bucket_view": r"bucket_view(?!=false)",
    "skip_all_reduce_unused_params": r"skip_unused(?!=false)",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group, preload = parser.getgroup("ddp-repro"), "modules to import once, before the ranks are forked"
    group.addoption(
        "--ddp-backend", choices=BACKENDS, default="auto", help="backend of the ranks (auto: nccl with GPUs, else gloo)"
    )
    group.addoption("--ddp-preload", action="append", default=[], metavar="MODULE[,MODULE]", help=preload)
    parser.addini("ddp_preload", preload, type="args")


@pytest.hookimpl(tryfirst=True)  # before -k selects
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Lets ``-k`` find a test by each feature and bug that it is about, spelt with ``-`` or with ``_``."""
    if not config.getoption("keyword"):
        return
    # Only our own words get a second spelling, so that -k stays as it was for a project's other tests.
    words = [*AXES, *(bug.id.replace("-", "_") for bug in catalogue.bugs())]
    for item in items:
        name = re.sub("[- ]", "_", item.nodeid.lower())
        keywords = [word for word in words if word in name]
        keywords += [axis for axis, pattern in _SHORT_NAMES.items() if re.search(pattern, name)]
        if hasattr(item, "callspec"):
            keywords += _settings_in_use(item.callspec.params)
        for keyword in keywords:
            item.extra_keyword_matches.update([keyword.replace("-", "_"), keyword.replace("_", "-")])


def _settings_in_use(parameters: dict[str, Any]) -> Iterator[str]:
    """``axis_value`` for each axis that a test's parameters move from its default, by name, in a dict or in a cell."""
    settings = list(parameters.items())
    for value in parameters.values():
        cell = value.cell if isinstance(value, _Placed) else value
        if isinstance(cell, Cell):
            settings += cell.settings().items()
        elif isinstance(value, dict):
            settings += value.items()
    for axis, value in settings:
        if axis in AXES and isinstance(value, int | str) and value and value != AXES[axis].default:
            yield f"{axis}_{value}"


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


@dataclass(frozen=True)
class _Placed:
    """A cell, and the folders that its workload's module is looked for in."""

    cell: Cell
    folders: tuple[Path, ...]


def cells(
    matrix: str | os.PathLike[str] | None = None, suite: str | None = None, only: Sequence[str] = ()
) -> list[Any]:
    """The cells of a suite, for ``pytest.mark.parametrize``. A relative path starts beside the calling file."""
    from .matrix.suites import load_suite

    here = Path(sys._getframe(1).f_globals.get("__file__", "tests")).resolve().parent
    path = None if matrix is None else here / matrix
    folders = (path.parent, here) if path else (here,)
    chosen = load_suite(path, suite).cells([only] if isinstance(only, str) else only)
    return [pytest.param(_Placed(cell, folders), id=cell.id) for cell in chosen]


@pytest.fixture(scope="session")
def prove(_ddp_launcher: Launcher, pytestconfig: pytest.Config) -> Callable[..., None]:
    """``prove(cell, expect="catalogue")``: run one of ``cells()``, and fail the test unless it ends as expected."""
    from .matrix.prover import Prover

    preflight(_ddp_launcher)
    prover_for = functools.cache(functools.partial(Prover, _ddp_launcher))

    def prove(placed: _Placed, expect: str = "catalogue") -> None:
        __tracebackhide__ = True
        if not isinstance(placed, _Placed):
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
            pytestconfig.stash.setdefault(_FIXED_CELLS, []).append(outcome)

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


@pytest.hookimpl(tryfirst=True)  # before the report copies the properties
def pytest_runtest_makereport(item: pytest.Item) -> None:
    """Under pytest-xdist only a test's report reaches the process that prints, and it carries only plain values."""
    for outcome in item.config.stash.get(_FIXED_CELLS, []):
        assert outcome.fixed
        item.user_properties.append((_FIXED_PROPERTY, (outcome.bug, str(outcome.attempt.verdict), outcome.fixed.fixes)))
    item.config.stash[_FIXED_CELLS] = []


def _fixed_cells(report: object) -> list[Any]:
    return [value for name, value in getattr(report, "user_properties", ()) if name == _FIXED_PROPERTY]


def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    """With ``-v``, the line of a test that passed names the fixes that it needed."""
    fix_ids: list[str] = []
    for _, _, fixes in _fixed_cells(report):
        fix_ids += fixes
    if fix_ids and report.when == "call" and report.passed and not hasattr(report, "wasxfail"):
        return "passed", ".", f"PASSED (with the fix for {' and '.join(dict.fromkeys(fix_ids))})"
    return None


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """A pass alone would say that these settings are safe as they are."""
    verdicts: dict[tuple[str, tuple[str, ...]], Counter[str]] = defaultdict(Counter)
    for reports in terminalreporter.stats.values():
        for report in reports:
            if getattr(report, "when", "") == "teardown":  # a test's last report has all of its properties
                for bug_id, verdict, fix_ids in _fixed_cells(report):
                    verdicts[bug_id, tuple(fix_ids)][verdict] += 1
    if verdicts:
        terminalreporter.section("ddp-repro: cells that match only with a fix", yellow=True)
    for (bug_id, fix_ids), counts in sorted(verdicts.items()):
        cell_count = f"{counts.total()} cell{'s' if counts.total() > 1 else ''}"
        terminalreporter.line(f"{bug_id}: {cell_count} ({' or '.join(sorted(counts))} without the fix)")
        fixes = filter(None, (catalogue.find(fix_id).fix for fix_id in fix_ids))
        terminalreporter.line(labelled((fix.kind, fix.description) for fix in fixes))
        terminalreporter.line(f"  use it: ddp-repro fix {' '.join(fix_ids)} -- LAUNCH COMMAND")
