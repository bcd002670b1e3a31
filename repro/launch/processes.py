"""Whether a process that is not our own child has ended."""

from __future__ import annotations

import psutil


def alive(process: psutil.Process) -> bool:
    """A zombie has ended, although in a container no init may ever reap it."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
