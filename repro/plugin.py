"""The pytest front: the ``spawn`` fixture. Load it with ``-p repro.plugin`` or ``pytest_plugins``."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from .launch import spawn as spawning
from .launch.devices import BACKENDS
from .launch.launcher import Launcher
from .launch.spawn import RankError, RankTimeout

__all__ = ["RankError", "RankTimeout", "spawn"]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ddp-repro").addoption(
        "--ddp-backend", choices=BACKENDS, default="auto", help="backend of the ranks (auto: nccl with GPUs, else gloo)"
    )


@pytest.fixture(scope="session")
def _ddp_launcher(pytestconfig: pytest.Config) -> Iterator[Launcher]:
    def warn(message: str) -> None:
        warnings.warn(pytest.PytestWarning(message), stacklevel=1)

    with Launcher(pytestconfig.getoption("--ddp-backend"), notify=warn) as launcher:
        yield launcher


@pytest.fixture(scope="session")
def spawn(_ddp_launcher: Launcher) -> Callable[..., list[Any]]:
    """``spawn(function, *args, world_size=2, timeout=120, backend=None)``: each fresh rank's return value."""
    return functools.partial(spawning.spawn, _ddp_launcher)
