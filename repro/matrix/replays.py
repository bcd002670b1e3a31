"""Lets cells share a replay. Most of a suite's cells train the very same numbers, and a process on a GPU is dear."""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

from ..core.cell import Cell, Strategy
from ..core.observed import samples_of
from ..core.trace import Trace
from .training.histories import ranks_of_one_model

# More than the distinct replays of the core suite, whose cells come back to each of them.
_KEPT = 32
_TRACES = ("replay", "large_batch")


def key(cell: Cell, ranks: Sequence[Trace]) -> object:
    """All that the reference reads, bit for bit, so sharing it takes nothing from the proof."""
    read: list[object] = [cell.workload, cell.precision, cell.accumulate_grad_batches, cell.world_size]
    read += [cell.uneven_inputs, cell.strategy is Strategy.DDP, cell.pipeline, *map(samples_of, ranks)]
    for step in itertools.chain(*(ranks[rank].steps for rank in ranks_of_one_model(cell))):
        read += [step.loss_scale, step.skipped]
        for name, tensor in (*step.before.items(), *step.gradients.items()):
            read += [name, tensor and tensor.digest]
    return tuple(read)


class SharedReplays:
    def __init__(self) -> None:
        self._files: OrderedDict[object, dict[str, bytes]] = OrderedDict()
        self._lock = threading.Lock()

    def copy_into(self, folder: Path, key: object) -> bool:
        """Whether there was one."""
        with self._lock:
            if key not in self._files:
                return False
            self._files.move_to_end(key)
            files = self._files[key]
        for name, data in files.items():
            (folder / name).write_bytes(data)
        return True

    def keep(self, folder: Path, key: object) -> None:
        files = {path.name: path.read_bytes() for path in folder.iterdir() if path.stem in _TRACES}
        with self._lock:
            self._files[key] = files
            if len(self._files) > _KEPT:
                self._files.popitem(last=False)
