"""Runs many cells at once, as many as the machine has room for."""

from __future__ import annotations

import concurrent.futures as futures
from collections.abc import Callable, Sequence

from ..core.cell import Cell
from ..core.outcome import Outcome
from ..launch.launcher import Launcher
from .prover import Prover


def run_cells(
    launcher: Launcher, prover: Prover, cells: Sequence[Cell], jobs: int | None, finished: Callable[[Outcome], None]
) -> None:
    """Call ``finished`` in this thread for each outcome. Without ``jobs``, ranks are counted against the machine.

    Whatever ends the run early, Ctrl-C included, also ends every rank.
    """
    room = jobs or launcher.slots
    running: dict[futures.Future[Outcome], int] = {}

    def collect() -> None:
        for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
            del running[future]
            finished(future.result())

    with futures.ThreadPoolExecutor(room) as pool:
        try:
            for cell in cells:
                # Nothing is known of the memory and disk that a user's model needs, so it runs alone.
                size = 1 if jobs else room if cell.has_own_workload else cell.world_size
                while running and sum(running.values()) + size > room:
                    collect()
                running[pool.submit(prover.prove, cell)] = size
            while running:
                collect()
        except BaseException:
            launcher.cancel()
            raise
