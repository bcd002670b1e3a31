"""Arms a process. Nothing here imports torch: the script may first want to set variables that torch reads."""

from __future__ import annotations

import json
import os
import sys
from typing import TYPE_CHECKING

from ...launch.inside import rehearsal
from . import variables
from .imports import after_import

if TYPE_CHECKING:
    from .journal import RankJournal

FIXES = "DDP_REPRO_FIXES"
FOLDER = "DDP_REPRO_CHECK_FOLDER"
STEPS = "DDP_REPRO_CHECK_STEPS"


class CannotWatch(Exception):
    """This torch is not as the watcher expects. That ends the process, and is no fault of the script."""


def _watch(journal: RankJournal) -> None:
    try:
        steps, single_process, plan = (
            int(os.environ[STEPS]),
            variables.SINGLE_PROCESS in os.environ,
            os.environ.get(variables.TRIAL),
        )
        if variables.RESUME in os.environ:
            from .resume.watcher import ResumeWatcher

            ResumeWatcher(journal, steps, variables.Launch[os.environ[variables.RESUME]]).install()
        elif plan is None:
            from .watcher import Watcher

            Watcher(journal, steps, single_process).install()
        else:
            from .trial import Trial

            Trial(journal, steps, json.loads(plan or "null")).install()
    except Exception as error:
        version = getattr(sys.modules["torch"], "__version__", "of no version")
        raise CannotWatch(f"check cannot watch torch {version} ({type(error).__name__}: {error})") from error


def start() -> None:
    folder, ids = os.environ.get(FOLDER, ""), os.environ.get(FIXES, "").split()
    journal = None
    if variables.SINGLE_PROCESS in os.environ:
        variables.make_a_world_of_one()
    if folder:
        from . import sandbox_hooks
        from .journal import RankJournal

        sandbox_hooks.install(folder)
        journal = RankJournal(folder)
        journal.catch_endings()

    def arm() -> None:
        if rehearsal.wanted():
            rehearsal.move_backward_to_a_worker_thread()
        if journal:
            _watch(journal)
        if ids:
            from .fixing import Fixing

            Fixing(ids).install()

    after_import("torch", arm)
