"""Keeps a job's signals among its own processes. A launch script's ``pkill python`` would end the user's real run."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import re
from pathlib import Path

import psutil

from . import syscalls
from .seccomp import Notification


def _is_the_jobs(pid: int) -> bool:
    """All of them are below this process, which adopts their orphans."""
    process: psutil.Process | None = psutil.Process(pid)
    while process and process.ppid() != os.getpid():
        process = process.parent()
    return process is not None


def _is_a_group_of_the_job(group: int) -> bool:
    """The job has a session of its own, so no group has members on both sides."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(process.pid) == group:
                return True
    os.killpg(group, 0)  # raises what the job's own call would, if there is no such group
    return False


def _stays_inside(request: Notification) -> bool:
    target, caller = ctypes.c_int(request.values[0]).value, f"/proc/{request.thread}"
    if syscalls.OF_SIGNALS[request.number] == "pidfd_send_signal":
        found = re.search(r"^Pid:\s+(\d+)", Path(f"{caller}/fdinfo/{target}").read_text(), re.M)
        return _is_the_jobs(int(found[1] if found else os.path.basename(os.readlink(f"{caller}/fd/{target}"))))
    if target == 0 or os.readlink(f"{caller}/ns/pid") != os.readlink("/proc/self/ns/pid"):  # its group, or a container
        return True
    return _is_the_jobs(target) if target > 0 else target != -1 and _is_a_group_of_the_job(-target)


def serve(request: Notification) -> None:
    """Any other process is to the job as another user's."""
    try:
        if _stays_inside(request):
            request.answer(None)
        else:
            request.answer(0, errno.EPERM)
    except (psutil.NoSuchProcess, ProcessLookupError, ValueError):
        request.answer(0, errno.ESRCH)
    except (psutil.Error, OSError):
        request.answer(0, errno.EPERM)
