"""What ``pytest -k`` can select by: the axes of a test's cell, and our own words in either spelling."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from .. import catalogue
from ..core.cell import AXES, Cell


@dataclass(frozen=True)
class CellParameter:
    """What ``cells()`` gives a test: a cell, and the folders that its workload's module is looked for in."""

    cell: Cell
    folders: tuple[Path, ...]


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
        if hasattr(item, "callspec"):
            keywords += _settings_in_use(item.callspec.params)
        for keyword in keywords:
            item.extra_keyword_matches.update([keyword.replace("-", "_"), keyword.replace("_", "-")])


def _settings_in_use(parameters: dict[str, Any]) -> Iterator[str]:
    """``axis_value`` for each axis that a test's parameters move from its default, by name, in a dict or in a cell."""
    settings = list(parameters.items())
    for value in parameters.values():
        cell = value.cell if isinstance(value, CellParameter) else value
        if isinstance(cell, Cell):
            settings += cell.settings().items()
        elif isinstance(value, dict):
            settings += value.items()
    for axis, value in settings:
        if axis in AXES and isinstance(value, int | str) and value and value != AXES[axis].default:
            yield f"{axis}_{value}"
