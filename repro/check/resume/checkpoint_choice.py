"""Chooses a checkpoint of the first launch, keeps the files once every rank has written its part, and ends it.

A rank that has saved holds before its next backward. ``probes/resume/holding.py`` is that end.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ...core.events.nodes import NodeState
from ...core.events.process import Heartbeat
from ...core.events.resume import Hold, Position
from ..probes.rendezvous import ALL_HERE, publish
from ..probes.resume.holding import LAST_STEP, RELEASED
from ..sandbox.launcher import SandboxedCommand

# Enough for optimizers that take turns to step twice each, and to see a schedule move.
STEPS_AFTER = 5
_BLOCKED_SECONDS = 2.0  # several heartbeats, so that the stack is no old one
LAST = sys.maxsize  # as the checkpoint that is wanted: the last within the steps
_FOR_GOOD = Position(sys.maxsize)


def _has_written(heartbeat: Heartbeat, position: Position) -> bool:
    """A pipeline's earlier stage gets to no backward while a later one holds. It waits in a collective."""
    status = heartbeat.status
    if status.reached and status.reached >= position:
        return True
    return bool(heartbeat.place.collective) and time.time() - status.advanced > _BLOCKED_SECONDS


class CheckpointChooser:
    """``wanted`` counts the job's checkpoints from 1. Without it, the first one with an optimizer's state is taken,
    since a job may also export its best weights. If none has any, the first of all stays.
    """

    def __init__(
        self, folder: Path, wanted: int | None, steps: int, real_files: bool, say: Callable[[str], None]
    ) -> None:
        self._folder, self._wanted, self._steps, self._real_files, self._say = folder, wanted, steps, real_files, say
        self._seen: list[Position] = []
        self.kept: Position | None = None

    def has_enough(self, node: NodeState, sandbox: SandboxedCommand) -> bool:
        if len(node.ranks) < node.world and (self._folder / ALL_HERE).exists():  # the others are on another node
            return True
        holds = [heartbeat.status.hold for heartbeat in node.running if heartbeat.status.hold]
        position = min((hold.position for hold in holds if hold.position not in self._seen), default=None)
        if position and len(node.ranks) == node.world and all(_has_written(each, position) for each in node.running):
            self._consider(Hold(position, any(h.with_optimizer for h in holds if h.position == position)), sandbox)
        steps = [heartbeat.status.steps for heartbeat in node.running]
        if self._real_files and self.kept and node.parked:  # at its next save
            return min(steps, default=0) == max(steps, default=0)
        return not self.kept and position is None and min(steps, default=0) > self._steps

    def _consider(self, hold: Hold, sandbox: SandboxedCommand) -> None:
        self._seen.append(hold.position)
        is_chosen = len(self._seen) == self._wanted if self._wanted else hold.with_optimizer or self._real_files
        too_late = hold.position > Position(self._steps)
        if not too_late and (is_chosen or self._wanted == LAST or not (self._wanted or self.kept)):
            self._say(f"keeping the checkpoint of optimizer step {hold.position.steps}")
            if not self._real_files:
                sandbox.keep_files()
            self.kept = hold.position
        if is_chosen and not too_late:
            publish(self._folder / LAST_STEP, b"%d" % (hold.position.steps + STEPS_AFTER))
        released = _FOR_GOOD if is_chosen or too_late else hold.position
        publish(self._folder / RELEASED, json.dumps([released.steps, released.backwards]).encode())
