"""Holds a rank that has saved until the job's files are kept, and names the files through which it is told things.

``resume/chooser.py`` is the other end. It imports this module, which therefore must not import torch.
"""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path

from ....core.events.resume import Hold, Position
from ..journal import RankJournal

# In the scratch folder: as JSON, the steps and backwards of the position up to which ranks may go on.
RELEASED = "released"
LAST_STEP = "last-step"  # the number of the step after which they park, once a checkpoint is chosen
_POLL_SECONDS = 0.01


def lent_to(folder: Path, rank: int) -> Path:
    """The file in the resumed launch's folder that has this rank's ``LentRandomState``."""
    return folder / f"random-state-{rank}"


def _released(journal: RankJournal) -> Position:
    with contextlib.suppress(FileNotFoundError):
        return Position(*json.loads((journal.folder / RELEASED).read_text()))
    return Position()


def is_the_last(journal: RankJournal, step: int) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return step >= int((journal.folder / LAST_STEP).read_text())
    return False


def hold(journal: RankJournal, at: Hold) -> None:
    if _released(journal) < at.position:
        journal.advance(reached=at.position, hold=at)
        journal.beat()
        while _released(journal) < at.position:
            time.sleep(_POLL_SECONDS)
        journal.advance(hold=None)
