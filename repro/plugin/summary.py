"""What pytest prints about the cells that ``prove`` passed only with a fix."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import pytest

from .. import catalogue
from ..core.outcome import Outcome
from ..core.text import labelled

# The cells that matched only with a fix, until the report of the running test takes them.
_FIXED_CELLS = pytest.StashKey[list[Outcome]]()
# A test's property for each such cell: its bug, its verdict without a fix, and the ids of the fixes.
_FIXED_PROPERTY = "ddp_repro_fixed"


def note_fixed_cell(config: pytest.Config, outcome: Outcome) -> None:
    config.stash.setdefault(_FIXED_CELLS, []).append(outcome)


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
