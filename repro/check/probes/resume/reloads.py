"""Under ``check``: reads the optimizers when the script saves, and again at their first step after it has loaded."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any

from ....core.events.resume import OptimizerState, Position, StateSeen
from ....record.recorder import Patches, Recorder
from ..journal import RankJournal
from .keys import Keys
from .optimizers import Optimizers
from .saves import Saves


class Reloads:
    def __init__(self, journal: RankJournal, recorder: Recorder) -> None:
        self._journal, self._recorder = journal, recorder
        self._saves = Saves(journal, recorder.parameters.items, self._read_at_the_save)
        self._optimizers, self._keys = Optimizers(journal), Keys(journal)
        self._at_the_save: tuple[OptimizerState, ...] = ()
        self._loads_before_saving: int | None = None
        self._loads_by_optimizer: dict[int, int] = {}  # how many had come before its latest step

    def install(self, patches: Patches) -> None:
        for part in (self._saves, self._optimizers, self._keys):
            part.install(patches)

    def _names(self) -> dict[int, str]:
        return {id(weight): name for name, weight in self._recorder.parameters.items()}

    def _read_at_the_save(self) -> None:
        """Not from a background thread, beside which training goes on."""
        self._at_the_save = ()
        if threading.get_ident() == self._saves.writers.script:
            with self._journal.watching("a save"):
                self._at_the_save = self._optimizers.read_all(self._names())
        if self._loads_before_saving is None:
            self._loads_before_saving = self._saves.loads

    def step_begins(self, optimizer: Any) -> None:
        self._saves.writers.script = threading.get_ident()
        self._keys.report()
        saved = self._saves.take(Position(self._journal.trace.steps))
        if saved and self._at_the_save:
            self._journal.write(dataclasses.replace(saved, optimizers=self._at_the_save))
        number, loads = self._optimizers.number(optimizer), self._saves.loads
        before = self._loads_before_saving
        if before is not None and loads > max(before, self._loads_by_optimizer.get(number, 0)):
            self._journal.write(StateSeen(self._optimizers.read(optimizer, self._names())))
        self._loads_by_optimizer[number] = loads

    def script_ended(self) -> None:
        self._keys.report()
