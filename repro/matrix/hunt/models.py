"""Draws a small model, and lists the smaller ones that a failing model may be shrunk to."""

from __future__ import annotations

import random
from collections.abc import Iterator

from ...core.graph import KINDS, Graph, Step

# Enough for two branches, their sum and a few oddities. Each further step only makes a failure slower to shrink.
_FEWEST_STEPS, _MOST_STEPS = 3, 8
# Sums join the branches, and without them most steps would lead nowhere.
_WEIGHTS = {"linear": 3, "add": 3, "sparse": 1.5, "unused": 0.3, "out": 0.5}
# DDP refuses a model with a layer that the loss does not reach, and that error hides all else in the cell.
_CHANCE_TO_KEEP_DEAD_STEPS = 0.15


def draw(luck: random.Random) -> Graph:
    while True:
        graph = _any_steps(luck)
        if luck.random() > _CHANCE_TO_KEEP_DEAD_STEPS:
            graph = _without_dead_steps(graph)
        if len(graph.steps) >= _FEWEST_STEPS and not graph.problem():
            return graph


def _any_steps(luck: random.Random) -> Graph:
    steps = [Step("linear", (0,))] if luck.random() < 0.5 else []
    length = luck.randint(_FEWEST_STEPS, _MOST_STEPS)
    while len(steps) < length:
        (name,) = luck.choices(list(KINDS), [_WEIGHTS.get(name, 1) for name in KINDS])
        # The latest value is the likeliest first input, so that the steps form a chain with branches into it.
        numbers = [luck.choice([len(steps), luck.randint(0, len(steps))]), luck.randint(0, len(steps))]
        step = Step(name, tuple(numbers[: KINDS[name].numbers]))
        if not Graph((*steps, step)).problem_of(len(steps) + 1):
            steps.append(step)
    return Graph(tuple(steps))


def _without_dead_steps(graph: Graph) -> Graph:
    needed = graph.in_the_loss | graph.leading_to(*graph.named_by("out"))
    for number, step in reversed(list(graph.numbered())):
        if number in needed:
            needed.update(graph.leading_to(*step.numbers))  # the layer that it borrows, too
        elif not KINDS[step.kind].ends:
            graph = _without(graph, number, 0)
    return graph


def _without(graph: Graph, gone: int, stand_in: int) -> Graph:
    """The steps that took its value take ``stand_in``, an earlier one."""
    steps = []
    for number, step in graph.numbered():
        if number != gone:
            numbers = [stand_in if each == gone else each - (each > gone) for each in step.numbers]
            steps.append(Step(step.kind, tuple(numbers)))
    return Graph(tuple(steps))


def _with(graph: Graph, number: int, step: Step) -> Graph:
    return Graph((*graph.steps[: number - 1], step, *graph.steps[number:]))


def _changes(graph: Graph) -> Iterator[Graph]:
    yield _without_dead_steps(graph)
    for number, step in reversed(list(graph.numbered())):
        for stand_in in dict.fromkeys([*step.inputs, 0]):
            yield _without(graph, number, stand_in)
    for number, step in graph.numbered():
        if simpler := KINDS[step.kind].simpler:
            yield _with(graph, number, Step(simpler, (*step.numbers, 0)[: KINDS[simpler].numbers]))
        for place, value in enumerate(step.inputs):
            if value:
                yield _with(graph, number, Step(step.kind, (*step.numbers[:place], 0, *step.numbers[place + 1 :])))


def smaller(graph: Graph) -> list[Graph]:
    """Each has fewer steps, a simpler kind of step, or the input in place of a value. The biggest cuts come first."""
    return [other for other in dict.fromkeys(_changes(graph)) if other != graph and not other.problem()]
