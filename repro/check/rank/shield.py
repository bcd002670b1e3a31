"""What each Python process adds to the isolation of files (see ``check/isolation``)."""

from __future__ import annotations

import errno
import functools
import os
import shutil
import sys
import time
from importlib.machinery import PathFinder
from typing import Any, Callable

from . import refusals
from .imports import after_import
from .journal import RankJournal
from .redirect import Redirect, replace
from .shadow import COPIES, Shadow

# The warden lists here what the kernel does for the job.
MEANS = "DDP_REPRO_CHECK_ISOLATION"
OVERLAY, INTERCEPTION, LANDLOCK = "overlay", "interception", "landlock"


def _move_across_mounts(original: Callable[..., None], source: Any, target: Any, **kwargs: Any) -> None:
    """The overlay splits one file system into several, and cannot rename a folder that was there before."""
    try:
        original(source, target, **kwargs)
    except OSError as error:
        if error.errno != errno.EXDEV or kwargs:
            raise
        if os.path.isdir(source) and not os.path.islink(source):
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(source)
        else:
            shutil.copy2(source, target, follow_symlinks=False)
            os.unlink(source)


def _allow_entering_new_folders(scratch: str) -> None:
    """The warden can open a folder of the shadow for a process, but cannot always make it the current one."""
    copies = os.path.join(scratch, COPIES, "")

    def actual(folder: Any) -> Any:
        if isinstance(folder, int) or not os.path.isdir(folder):
            return folder
        handle = os.open(folder, os.O_PATH)
        try:
            found = os.readlink(f"/proc/self/fd/{handle}")
        finally:
            os.close(handle)
        return found if found.startswith(copies) else os.path.realpath(folder)

    def start_there() -> None:
        popen = sys.modules["subprocess"].Popen
        original = popen.__init__

        @functools.wraps(original)
        def start(*args: Any, **kwargs: Any) -> None:
            if kwargs.get("cwd"):
                kwargs["cwd"] = actual(kwargs["cwd"])
            original(*args, **kwargs)

        popen.__init__ = start

    replace(os, "chdir", lambda original, path: original(actual(path)))
    after_import("subprocess", start_there)


class _NewModules:
    """The last finder: Python's import reads past the redirect, and would miss a module that the job wrote."""

    def __init__(self, scratch: str) -> None:
        self._copies = os.path.join(scratch, COPIES)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        folders = sys.path if path is None else path
        copies = [self._copies + os.path.realpath(folder) for folder in folders if isinstance(folder, str)]
        for copy in copies:
            sys.path_importer_cache.pop(copy, None)
        return PathFinder.find_spec(name, copies, target)


def _redirect_python(journal: RankJournal, under_landlock: bool) -> None:
    scratch = str(journal.folder)

    def end_the_job(action: str) -> None:
        refusals.record(scratch, "the script", action, time.time())
        journal.park()

    def examine(error: BaseException, when: float) -> None:
        action = refusals.behind(error, redirect.only_in_shadow, under_landlock)
        if action:
            refusals.record(scratch, "the script", action, when)

    redirect = Redirect(Shadow(scratch), end_the_job)
    redirect.install()
    sys.meta_path.append(_NewModules(scratch))
    journal.on_error = examine


def _excuse_read_only(scratch: str, error: BaseException, when: float) -> None:
    """What no overlay covers is read-only, and without interception the job runs into that."""
    if os.strerror(errno.EROFS) in str(error):
        refusals.record(scratch, "the script", f"write beside the overlay ({str(error)[:200]})", when)


def install(journal: RankJournal) -> None:
    means = os.environ.get(MEANS, "").split()
    if OVERLAY in means:
        for name in ("rename", "replace"):
            replace(os, name, _move_across_mounts)
        if INTERCEPTION not in means:
            journal.on_error = functools.partial(_excuse_read_only, str(journal.folder))
    elif INTERCEPTION in means:
        _allow_entering_new_folders(str(journal.folder))
    else:
        _redirect_python(journal, LANDLOCK in means)
