"""``spawn``: a launch as a test sees it, with return values, exceptions and output."""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..core.errors import ReproError
from ..core.outcome import Ending, Failure
from .inside.job import Raised
from .launcher import DEFAULT_TIMEOUT, Launch, Launcher, labelled

# If the tests have imported one of these, the server does too, so that no rank waits for it.
_HEAVY = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "transformers.modeling_utils", "accelerate")


class RankError(ReproError):
    """A rank failed. ``rank`` is the one that failed first, and ``__cause__`` its exception if that can be pickled."""

    def __init__(self, failures: Sequence[Failure]) -> None:
        self.failures = tuple(failures)
        self.rank, self.traceback = failures[0].rank, failures[0].traceback
        sections = (
            f"--- rank {failure.rank} ---\n{failure.traceback}"
            + ("" if failure.ending is Ending.RAISED else f"{failure.message}\n")
            for failure in failures
        )
        super().__init__(f"rank {self.rank} failed: {failures[0].text}\n\n" + "\n".join(sections))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.failures,)


class RankTimeout(RankError, TimeoutError):
    """The ranks hung."""


def _original(launch: Launch) -> BaseException | None:
    raised = launch.reports[launch.failures[0].rank].result
    with contextlib.suppress(Exception):  # the text and the traceback are there in any case
        if isinstance(raised, Raised) and raised.pickled:
            return pickle.loads(raised.pickled)
    return None


def _values(launch: Launch) -> list[Any]:
    values = []
    for report in launch.reports:
        assert isinstance(report.result, bytes)
        try:
            values.append(pickle.loads(report.result))
        except Exception as error:
            message = f"the rank's result cannot be unpickled ({error!r}). Return plain data or CPU tensors."
            raise RankError([Failure(report.rank, Ending.RAISED, "UnpicklingError", message)]) from error
    return values


def spawn(
    launcher: Launcher,
    function: Callable[..., Any],
    *args: Any,
    world_size: int = 2,
    timeout: float = DEFAULT_TIMEOUT,
    backend: str | None = None,
) -> list[Any]:
    """Call ``function(*args)`` on fresh ranks, with the default process group ready. Returns each rank's value."""
    import pytest

    __tracebackhide__ = True
    launcher.preload(optional=[name for name in _HEAVY if name in sys.modules])
    # A test may send CUDA tensors through gloo.
    launch = launcher.run(function, *args, world_size=world_size, timeout=timeout, backend=backend, sees_gpus=True)
    for report in launch.reports:
        sys.stdout.write(labelled(report.rank, report.stdout))
        sys.stderr.write(labelled(report.rank, report.stderr))
    if not launch.failures:
        return _values(launch)
    first = launch.failures[0]
    if first.type in ("pytest.Skipped", "SkipTest"):
        pytest.skip(f"rank {first.rank}: {first.message}")
    if first.type == "pytest.XFailed":
        pytest.xfail(f"rank {first.rank}: {first.message}")
    raise (RankTimeout if first.ending is Ending.STUCK else RankError)(launch.failures) from _original(launch)
