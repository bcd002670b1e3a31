"""Running a command in an environment, with a timeout, so that nothing of it is left behind."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..core.errors import CannotRun
from ..launch.supervisor import JobStatus, ProcessTree, Stop, supervise

# A command that prints this much is in a loop, and would fill the disk that the environments need.
LOG_LIMIT = 100_000_000
_POLL_SECONDS = 0.2  # often enough to see a child before its parent ends, and to catch a log that runs away


class _LoggedCommand:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self._process, self._log = process, log
        self._tree = ProcessTree(process.pid)

    def listen(self, seconds: float) -> JobStatus:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(min(seconds, _POLL_SECONDS))
            return JobStatus(Stop.EXITED)
        self._tree.refresh()
        if self._log.stat().st_size > LOG_LIMIT:
            raise CannotRun(f"the command wrote more than {LOG_LIMIT // 10**6} MB to {self._log}. Make it print less.")
        return JobStatus()

    def kill(self) -> None:
        self._tree.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):  # orphans that were too young to be seen
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def run(
    command: Sequence[str], variables: Mapping[str, str], log: Path, timeout: float, folder: Path | None = None
) -> int | None:
    """The exit status, or ``None`` after ``timeout``. Both output streams go to ``log``."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            env=variables,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    running = _LoggedCommand(process, log)
    try:
        supervise(running, timeout)
        return process.returncode
    finally:
        running.kill()
