"""What the recorders of a user's script share. A rank has one: ``Watcher``, ``Trial`` or ``ResumeWatcher``.

Unlike a cell of the matrix, a script forms its own process group. Only then does a process know its rank and get a
trace, so nothing before that is recorded.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
import torch.distributed as dist

from ...record import private_names
from ...record.recorder import Recorder
from .journal import RankJournal

# A script may fit something small before it starts its ranks.
_STEPS_WITHOUT_A_GROUP_PER_STEP = 10


class ScriptRecorder(Recorder):
    """It watches ``steps`` optimizer steps. A ``single_process`` is the script run without its other ranks."""

    def __init__(self, journal: RankJournal, steps: int, single_process: bool = False) -> None:
        super().__init__(journal.trace)
        self._journal, self._limit, self._single_process = journal, steps, single_process
        self._steps_without_a_group = 0

    def install(self) -> None:
        if not dist.is_available():
            return
        private_names.on_missing(self._journal.missed)
        super().install()
        # An optimizer that was pickled into a spawned process is never built there.
        self.patches.around(torch.optim.Optimizer, "__setstate__", self._build_optimizer)
        self._install_probes()

    def _install_probes(self) -> None:
        raise NotImplementedError

    def _joined(self) -> None:
        self.trace = self._journal.trace

    def _build_optimizer(self, original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        super()._build_optimizer(original, optimizer, *args, **kwargs)
        if self._single_process:  # a script need not form a group of one
            self._journal.join(0, 1)
            self._joined()

    def _scaler_step(self, original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        step = functools.partial(super()._scaler_step, original) if self._journal.active else original
        return step(scaler, *args, **kwargs)

    def _count_a_step_without_a_group(self) -> None:
        """A script that never forms a group would otherwise train to its end."""
        self._steps_without_a_group += 1
        if self._steps_without_a_group >= _STEPS_WITHOUT_A_GROUP_PER_STEP * self._limit:
            self._journal.park()
