"""Arms a process. Nothing here imports torch: the script may first want to set variables that torch reads."""

from __future__ import annotations

import os

from ...launch.inside import rehearsal
from . import variables
from .imports import after_import

FIXES = "DDP_REPRO_FIXES"
FOLDER = "DDP_REPRO_CHECK_FOLDER"
STEPS = "DDP_REPRO_CHECK_STEPS"


def start() -> None:
    folder, ids = os.environ.get(FOLDER, ""), os.environ.get(FIXES, "").split()
    journal, first_run = None, os.environ.get(variables.ALONE)
    if first_run:
        variables.make_a_world_of_one()
    if folder:
        from . import shield
        from .journal import RankJournal

        journal = RankJournal(folder)
        journal.catch_endings()
        shield.install(journal)

    def arm() -> None:
        if rehearsal.wanted():
            rehearsal.move_backward_to_a_worker_thread()
        if journal and first_run:
            from .alone import Alone

            Alone(journal, first_run, int(os.environ[STEPS])).install()
        elif journal:
            from .watcher import Watcher

            Watcher(journal, int(os.environ[STEPS])).install()
        if ids:
            from .fixing import Fixing

            Fixing(ids).install()

    after_import("torch", arm)
