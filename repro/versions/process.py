"""Running a command in an environment, with a timeout, so that nothing of it is left behind."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from ..errors import CannotRun
from ..launch.processes import alive

LOG_LIMIT = 100_000_000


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
    # torchrun gives each worker a session of its own, so ending the process group is not enough.
    descendants: set[psutil.Process] = set()
    deadline = time.monotonic() + timeout
    try:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(0.2)
            with contextlib.suppress(psutil.Error):
                descendants.update(psutil.Process(process.pid).children(recursive=True))
            if time.monotonic() > deadline:
                return None
            if log.stat().st_size > LOG_LIMIT:
                raise CannotRun(f"the command wrote more than {LOG_LIMIT // 10**6} MB to {log}. Make it print less.")
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        process.wait()
        # The next run may need their port. psutil.wait_procs would sit out a zombie that no init reaps.
        deadline = time.monotonic() + 5
        while any(map(alive, descendants)) and time.monotonic() < deadline:
            time.sleep(0.01)
