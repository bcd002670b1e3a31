"""Finds the checkpoint that a job has resumed from, and pairs the resumed steps with those that followed its save."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.events.resume import Loaded, Position, Saved
from ..finding import Tried
from ..invariants.resume.optimizer import weights_difference
from ..invariants.resume.steps import Checkpoint, RankRuns, TrainingStep, steps_of
from ..invariants.resume.within_a_launch import CLOCK_SLACK
from ..sandbox import snapshot
from ..watched import WatchedJob

_ByRank = Sequence[Sequence[TrainingStep]]


@dataclass(frozen=True)
class Pairing:
    """``ranks`` are those that both launches have. The resumed one took some steps to ``warm_up`` before it loaded."""

    checkpoint: Checkpoint
    ranks: tuple[RankRuns, ...]
    warm_up: int

    @property
    def steps(self) -> int:
        return min(len(runs.pairs) for runs in self.ranks)

    @property
    def has_the_weights(self) -> bool:
        return have_equal_weights([runs.unbroken for runs in self.ranks], [runs.resumed for runs in self.ranks])


def saves(job: WatchedJob) -> list[Saved]:
    """In order, and at each position those of the lowest rank first."""
    return sorted((saved for rank in job.ranks for saved in rank.trace.of(Saved)), key=lambda saved: saved.position)


def positions(job: WatchedJob) -> list[Position]:
    return list(dict.fromkeys(saved.position for saved in saves(job)))


def tried(job: WatchedJob, saved: Saved, path: str) -> Tried:
    number = 1 + sum(position < saved.position for position in positions(job))
    return Tried(number, saved.position.steps, saved.position.backwards, path, saved.location)


def kept(job: WatchedJob, position: Position, folder: Path) -> Tried:
    """The script may have renamed what it saved. Then the largest of the snapshot's new files names it."""
    parts = [saved for saved in saves(job) if saved.position == position]
    sizes = snapshot.written_since(folder, min(saved.began for saved in parts) - snapshot.CLOCK_TICK)
    paths = [saved.path for saved in parts if any(f"{path}/".startswith(f"{saved.path}/") for path in sizes)]
    path = next(filter(None, paths), "") or max(sizes, key=sizes.__getitem__, default=parts[0].path)
    return tried(job, parts[0], path)


def new_loads(saving: WatchedJob, resumed: WatchedJob) -> list[tuple[int, Loaded]]:
    """The resumed launch's loads of what the first one has saved, each after so many steps."""
    since = saves(saving)[0].began - CLOCK_SLACK
    loads = [pair for rank in resumed.ranks for pair in rank.trace.with_steps(Loaded) if pair[1].modified >= since]
    return sorted(loads, key=lambda pair: pair[0])


def have_equal_weights(one: _ByRank, other: _ByRank) -> bool:
    """At the first of their steps."""
    for these, those in zip(one, other):
        if not these or not those or weights_difference(these[0].state.optimizer, those[0].state.optimizer):
            return False
    return True


def _resumed_from(saving: WatchedJob, latest: Saved, first: _ByRank, again: _ByRank) -> Saved:
    """The weights tell. A job may go back to an earlier checkpoint, and a thread may write one some steps late."""
    earlier = [saved for saved in saves(saving) if saved.position < latest.position]
    if latest.background:
        earlier += [dataclasses.replace(latest, position=Position(step)) for step in range(1, latest.position.steps)]
    for saved in (latest, *sorted(earlier, key=lambda each: each.position, reverse=True)):
        if have_equal_weights([steps[saved.position.steps :] for steps in first], again):
            return saved
    return latest


def pair(saving: WatchedJob, resumed: WatchedJob, files: Tried) -> Pairing:
    latest = next(saved for saved in saves(saving) if saved.position == Position(files.step, files.micro_batches))
    loads = new_loads(saving, resumed)
    warm_up = loads[0][0] if loads and all(loads[0][0] < len(rank.trace.steps) for rank in resumed.ranks) else 0
    lines = [loaded.location for _, loaded in sorted(loads, key=lambda pair: (pair[0], pair[1].path != files.path))]
    first = [steps_of(rank.trace) for rank in saving.ranks]
    again = [steps_of(rank.trace)[warm_up:] for rank in resumed.ranks]
    saved, ranks = _resumed_from(saving, latest, first, again), []
    for number, (steps, later) in enumerate(zip(first, again)):
        ranks.append(RankRuns(number, steps[: saved.position.steps], steps[saved.position.steps :], later))
    return Pairing(Checkpoint(saved, next(iter(lines), None)), tuple(ranks), warm_up)
