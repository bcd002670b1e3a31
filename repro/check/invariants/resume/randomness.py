"""The random generators. One that training does not draw from may be in any state."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ....catalogue.entries import resume_draws_alike, resume_loses_random_state
from ....core.text import some
from ...finding import Verified
from ...rule import Found
from .steps import Checkpoint, RankRuns


def _in_use(runs: RankRuns) -> list[str]:
    """Each pass over a DataLoader draws one number too, so a generator must move on more often than passes begin."""
    steps = runs.first_launch
    in_use = []
    for name in steps[-1].state.generators:
        moves = 0
        for one, other in itertools.pairwise(steps):
            passes = [
                {(drawn.loader, drawn.epoch) for b in step.batches for drawn, _ in b.drawn} for step in (one, other)
            ]
            same_pass = passes[1] <= passes[0] and other is not runs.unbroken[0]  # an evaluation may lie there
            moves += same_pass and one.state.generators.get(name) != other.state.generators.get(name)
        if moves * len(runs.first_of_each_optimizer) * 2 > len(steps) - 2 and moves:
            in_use.append(name)
    return in_use


def lost(runs: RankRuns) -> list[str]:
    """The generators that training draws from, and that are not where they should be."""
    names = []
    for name in _in_use(runs):
        states = [(one.state.generators.get(name), other.state.generators.get(name)) for one, other in runs.pairs]
        if any(expected != found for expected, found in states if expected and found):
            names.append(name)
    return names


def compare(checkpoint: Checkpoint, ranks: Sequence[RankRuns]) -> Iterator[Found]:
    names = list(dict.fromkeys(name for runs in ranks for name in lost(runs)))
    step = ranks[0].unbroken[0].number
    for name in names:
        expected, found = ({runs.pairs[0][side].state.generators.get(name) for runs in ranks} for side in (0, 1))
        if len(found) == 1 < len(expected):
            summary = f"after the resume all ranks draw the same random numbers from {name}, where each had its own"
            yield checkpoint.lost(resume_draws_alike.BUG, summary, step, warning=True)
            return
    if names:
        summary = f"the resume loses the random state: {some(names, 3)} gives other numbers than in the unbroken run"
        yield checkpoint.lost(resume_loses_random_state.BUG, summary, step, warning=True)
    elif any(map(_in_use, ranks)):
        yield Verified("the resume brings back the random generators that training draws from")
