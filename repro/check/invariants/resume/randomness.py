"""The random generators. One that training does not draw from may be in any state."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ....catalogue.entries.resume import resume_draws_alike, resume_loses_random_state
from ....core.events.resume import TORCH_GENERATORS
from ....core.text import some
from ...finding import Verified
from ...rule import Found
from .steps import Checkpoint, RankRuns, TrainingStep


def _passes(step: TrainingStep) -> set[tuple[int, int]]:
    return {(drawn.loader, drawn.epoch) for batch in step.batches for drawn, _ in batch.drawn}


def _in_use(runs: RankRuns) -> list[str]:
    """Those that move on in most rounds of the optimizers. A pass over a loader draws a number too, and so may the
    evaluation beside a checkpoint, so those steps do not count.
    """
    neighbours = []
    for one, other in itertools.pairwise(runs.first_launch):
        if _passes(other) <= _passes(one) and other is not runs.unbroken[0]:
            neighbours.append((one.state.generators, other.state.generators))
    rounds, in_use = len(neighbours) / len(runs.first_of_each_optimizer), []
    for name in runs.unbroken[0].state.generators:
        if sum(one.get(name) != other.get(name) for one, other in neighbours) > rounds / 2:
            in_use.append(name)
    return in_use


def _before_borrowing(runs: RankRuns) -> dict[str, tuple[bytes, bytes]]:
    """Torch's states at the first forward of the two runs, unless the forward sets its own seed."""
    unbroken, resumed = runs.pairs[0]
    expected = unbroken.batches[0].seen.random if unbroken.batches else None
    found = next((batch.seen.random for batch in resumed.batches if batch.seen.borrowed), None)
    if not expected or not found or expected.seed != unbroken.state.seed:
        return {}
    return dict(zip(TORCH_GENERATORS, zip(expected.generators, found.generators)))


def differing(runs: RankRuns) -> list[str]:
    """The generators that have given the compared steps other numbers."""
    names = []
    for name in _in_use(runs):
        states = [(one.state.generators.get(name), other.state.generators.get(name)) for one, other in runs.pairs]
        if any(expected != found for expected, found in states if expected and found):
            names.append(name)
    return names


def made_up_for(runs: RankRuns) -> list[str]:
    """Those that the resume had lost, and that were given the unbroken run's state at the first forward."""
    states = _before_borrowing(runs)
    return [name for name in _in_use(runs) if name in states and states[name][0] != states[name][1]]


def _first_states(runs: RankRuns, name: str) -> tuple[object, object]:
    unbroken, resumed = runs.pairs[0]
    at_the_step = unbroken.state.generators.get(name), resumed.state.generators.get(name)
    return _before_borrowing(runs).get(name, at_the_step)


def compare(checkpoint: Checkpoint, ranks: Sequence[RankRuns], without_effect: bool) -> Iterator[Found]:
    """Numbers that were ``without_effect`` on the samples and the gradients are no part of training."""
    names = [name for runs in ranks for name in made_up_for(runs) + ([] if without_effect else differing(runs))]
    names, step = list(dict.fromkeys(names)), ranks[0].unbroken[0].number
    for name in names:
        expected, found = map(set, zip(*(_first_states(runs, name) for runs in ranks)))
        if len(found) == 1 < len(expected):
            summary = f"after the resume all ranks draw the same random numbers from {name}, where each had its own"
            yield checkpoint.lost(resume_draws_alike.BUG, summary, step, warning=True)
            return
    if names:
        summary = f"the resume loses the random state: other numbers come from {some(names, 3)}"
        yield checkpoint.lost(resume_loses_random_state.BUG, summary, step, warning=True)
    elif any(map(_in_use, ranks)) and not any(map(differing, ranks)):
        yield Verified("the resume brings back the random generators that training draws from")
