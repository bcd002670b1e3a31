"""The traces of a cell's ranks, as one history of its training."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Sequence

from ...core.cell import Cell
from ...core.observed import samples_of
from ...core.pipeline_axis import RANKS_OF_A_PIPELINE
from ...core.trace import Moment, Trace, read_trace


def trace_name(rank: int, resumed: bool) -> str:
    return f"{'resumed' if resumed else 'rank'}{rank}"


def read_history(folder: Path, cell: Cell, rank: int, resumed: bool) -> Trace:
    """If ``resumed``, it has the steps up to the save, and then those of the run that loaded it."""
    unbroken = read_trace(folder, trace_name(rank, resumed=False))
    if not resumed:
        return unbroken
    later, saved = read_trace(folder, trace_name(rank, resumed=True)), cell.resume.steps_before_the_save
    moments = [moment for moment in unbroken.moments if moment.step < saved]
    moments += [Moment(saved + moment.step, moment.event) for moment in later.moments]
    return Trace((*unbroken.steps[:saved], *later.steps), tuple(moments))


def ranks_of_one_model(cell: Cell) -> range:
    """Between them they have recorded every weight."""
    return range(RANKS_OF_A_PIPELINE if cell.is_a_pipeline else 1)


def batches_taken(ranks: Sequence[Trace]) -> list[list[int]]:
    """By all of them together, in each step."""
    return [list(itertools.chain(*step)) for step in zip(*map(samples_of, ranks))]
