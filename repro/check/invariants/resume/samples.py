"""The place in the data: whether the resumed run trains on the samples that followed the save.

Equal inputs of the model settle it. Where they differ, that may be noise or augmentation, so a loader's indices decide.
Without those, it takes a tensor that noise has left alone, or samples that are known from another step.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ....core.text import some
from .steps import Batch, RankRuns, TrainingStep

_MOST_INDICES = 4  # shown of a batch


class Samples(Enum):
    IDENTICAL = auto()
    SAME = auto()  # with other noise, or other inputs beside them
    ALTERED = auto()  # the loader gives other values for the same indices
    OTHER = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Place:
    """``skipped`` counts the micro-batches from before the save that the resumed run does not repeat."""

    samples: Samples
    step: int = 0
    why: str = ""
    skipped: int = 0


@dataclass(frozen=True)
class _Pair:
    step: int
    expected: Batch
    found: Batch


def _numbered(steps: Sequence[TrainingStep]) -> list[tuple[int, Batch]]:
    return [(step.number, batch) for step in steps for batch in step.batches]


def _content(batch: Batch) -> tuple[object, ...]:
    return tuple(drawn.indices or drawn.rows for drawn, _ in batch.drawn) or batch.seen.inputs


def _where_else(pair: _Pair, runs: RankRuns) -> str:
    """Says at which step the first launch had the batch that the resumed run has now."""
    found = pair.found
    for step, batch in _numbered(runs.first_launch):
        if batch is not pair.expected and _content(found) and _content(found) == _content(batch):
            return f"it repeats the batch of step {step}" if step <= pair.step else f"it skips to that of step {step}"
    return ""


def _known_rows(pair: _Pair, ranks: Sequence[RankRuns]) -> bool:
    """Whether most of its other samples are ones that the first launch trained on at some step."""
    new = set(pair.found.seen.rows).difference(pair.expected.seen.rows)
    known = {row for runs in ranks for _, batch in _numbered(runs.first_launch) for row in batch.seen.rows}
    return bool(new) and 2 * len(new & known) >= len(new)


def _by_the_loaders(pairs: Sequence[_Pair], runs: RankRuns) -> Place | None:
    altered = None
    for pair in pairs:
        if not pair.expected.drawn or len(pair.expected.drawn) != len(pair.found.drawn):
            return None
        for (expected, then), (found, now) in zip(pair.expected.drawn, pair.found.drawn):
            if expected.rows and sorted(expected.rows) == sorted(found.rows):
                continue
            if not expected.indices or not found.indices:
                return None
            if then.split != now.split:
                return Place(
                    Samples.OTHER, pair.step, "the Subset holds other samples than before, as after a new split"
                )
            if sorted(expected.indices) == sorted(found.indices):
                altered = altered or (Place(Samples.ALTERED, pair.step) if expected.rows else None)
            elif then.replacement and not _where_else(pair, runs):  # such a sampler has no place, only a random state
                altered = altered or Place(Samples.ALTERED, pair.step)
            else:
                given, due = (some(batch.indices, _MOST_INDICES) for batch in (found, expected))
                why = _where_else(pair, runs) or f"its loader gives samples {given} where it gave {due}"
                return Place(Samples.OTHER, pair.step, why)
    return altered or Place(Samples.SAME)


def _share_a_tensor(pairs: Sequence[_Pair], runs: RankRuns) -> bool:
    """Such as the labels. One that is the same in most batches tells nothing, and a GAN's generator gets only noise."""
    batches = [batch for _, batch in _numbered(runs.first_launch)]
    counts = collections.Counter(digest for batch in batches for digest in set(batch.seen.inputs))
    shared = []
    for pair in pairs:
        common = set(pair.expected.seen.inputs) & set(pair.found.seen.inputs)
        shared.append(any(2 * counts[digest] <= len(batches) for digest in common))
    return any(shared) and all(one or other for one, other in itertools.pairwise(shared))


def _by_the_inputs(pairs: Sequence[_Pair], runs: RankRuns, ranks: Sequence[RankRuns], explained: bool) -> Place:
    differing = [pair for pair in pairs if pair.expected.seen.inputs != pair.found.seen.inputs]
    in_workers = any(began.workers for pair in pairs for _, began in pair.found.drawn)
    if explained and _share_a_tensor(pairs, runs):
        return Place(Samples.SAME)
    for pair in differing:
        if why := _where_else(pair, runs) or "they belong to other steps" * _known_rows(pair, ranks):
            return Place(Samples.OTHER, pair.step, why)
    if _share_a_tensor(pairs, runs):
        return Place(Samples.ALTERED if in_workers else Samples.SAME, differing[0].step)
    if explained or in_workers:
        return Place(Samples.UNKNOWN, differing[0].step)
    return Place(Samples.OTHER, differing[0].step, "its model gets other inputs, from the same random state")


def _from_offset(skipped: int, runs: RankRuns, ranks: Sequence[RankRuns], explained: bool) -> Place:
    expected, found = _numbered(runs.unbroken)[skipped:], _numbered(runs.resumed)
    pairs = [_Pair(step, one, other) for (step, one), (_, other) in zip(expected, found)]
    equal = all(pair.expected.seen.inputs == pair.found.seen.inputs for pair in pairs)
    # A model that gets no input, or always the same, shows nothing of the data.
    if equal and len({pair.expected.seen.inputs for pair in pairs}) > 1:
        place = Place(Samples.IDENTICAL)
    else:
        by_loaders = _by_the_loaders(pairs, runs)
        if equal:
            place = by_loaders if by_loaders and by_loaders.samples is not Samples.SAME else Place(Samples.IDENTICAL)
        else:
            place = by_loaders or _by_the_inputs(pairs, runs, ranks, explained)
    return Place(place.samples, place.step, place.why, skipped)


def compare(runs: RankRuns, ranks: Sequence[RankRuns], backwards: int, explained: bool) -> Place:
    """The save came after so many ``backwards`` of a step, which a resume may repeat or go on from.

    Other inputs are ``explained`` if random state or weights were lost, from which a script may compute them.
    """
    for unbroken, resumed in runs.pairs:
        if unbroken.state.epoch != resumed.state.epoch:
            why = f"it is in epoch {resumed.state.epoch}, where it should be in epoch {unbroken.state.epoch}"
            return Place(Samples.OTHER, unbroken.number, why)
    places = [_from_offset(skipped, runs, ranks, explained) for skipped in dict.fromkeys([0, backwards])]
    return min(places, key=lambda place: place.samples.value)
