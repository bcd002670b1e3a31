"""The place in the data: whether the resumed run trains on the samples that followed the save.

Equal inputs of the model settle it. Where they differ, that may be noise or augmentation, so a loader's indices decide.
Without those, it takes a tensor that noise has left alone, or samples that are known from another step.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from ....core.text import some
from .steps import Batch, RankRuns, TrainingStep

_MOST_INDICES = 4  # shown of a batch
_FEWEST_ROWS = 0.2  # of a micro-batch, equal and in the same places: more than by chance, and less than a GAN's third


class Samples(Enum):
    IDENTICAL = auto()
    SAME = auto()  # with other noise, or other inputs beside them
    ALTERED = auto()  # the loader gives other values for the same indices
    OTHER = auto()
    OTHER_DATASET = auto()
    UNKNOWN = auto()


class Noise(Enum):
    """Of the resumed run. Lost weights count as ``OTHER`` noise too, since a script may compute inputs from them."""

    SAME = auto()
    OTHER_AT_FIRST = auto()  # until the first forward, where it has borrowed the unbroken run's random state
    OTHER = auto()


@dataclass(frozen=True)
class Place:
    """``skipped`` counts the micro-batches from before the save that the resumed run does not repeat."""

    samples: Samples
    step: int = 0
    why: str = ""
    skipped: int = 0


@dataclass(frozen=True, eq=False)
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


def _first_with_known_rows(pairs: Sequence[_Pair], ranks: Sequence[RankRuns]) -> _Pair | None:
    """Most of its other samples are ones that the first launch trained on at some step."""
    known = {row for runs in ranks for _, batch in _numbered(runs.first_launch) for row in batch.seen.rows}
    for pair in pairs:
        new = set(pair.found.seen.rows).difference(pair.expected.seen.rows)
        if new and 2 * len(new & known) >= len(new):
            return pair
    return None


def _by_the_loaders(pairs: Sequence[_Pair], runs: RankRuns) -> Place | None:
    altered = None
    for pair in pairs:
        if not pair.expected.drawn or len(pair.expected.drawn) != len(pair.found.drawn):
            return None
        datasets = zip(pair.expected.datasets, pair.found.datasets)
        for (expected, then), (found, now), read in zip(pair.expected.drawn, pair.found.drawn, datasets):
            if expected.rows and sorted(expected.rows) == sorted(found.rows):
                continue
            if not expected.indices or not found.indices:
                return None
            if then.split != now.split:
                return Place(Samples.OTHER_DATASET, pair.step, "the Subset holds other samples, as after a new split")
            if sorted(expected.indices) == sorted(found.indices):
                if all(read) and read[0] != read[1]:
                    return Place(
                        Samples.OTHER_DATASET, pair.step, "its dataset has other samples or labels at the same indices"
                    )
                altered = altered or (Place(Samples.ALTERED, pair.step) if expected.rows else None)
            elif then.replacement and not _where_else(pair, runs):  # such a sampler has no place, only a random state
                altered = altered or Place(Samples.ALTERED, pair.step)
            else:
                given, due = (some(batch.indices, _MOST_INDICES) for batch in (found, expected))
                why = _where_else(pair, runs) or f"its loader gives samples {given} where it gave {due}"
                return Place(Samples.OTHER, pair.step, why)
    return altered or Place(Samples.SAME)


def _parts(batch: Batch) -> set[object]:
    return {*batch.seen.inputs, *enumerate(batch.seen.rows)}


def _share_a_part(pairs: Sequence[_Pair], runs: RankRuns, tensors_count: bool) -> bool:
    """Such as the labels, or a GAN's real samples. A part that most batches have tells nothing, and every other
    micro-batch may have only noise.
    """
    batches = [batch for _, batch in _numbered(runs.first_launch)]
    counts = collections.Counter(part for batch in batches for part in _parts(batch))
    shared = []
    for pair in pairs:
        common = {part for part in _parts(pair.expected) & _parts(pair.found) if 2 * counts[part] <= len(batches)}
        tensors = common.intersection(pair.found.seen.inputs)
        rows = len(common - tensors) > _FEWEST_ROWS * len(pair.found.seen.rows)
        shared.append(rows or (tensors_count and bool(tensors)))
    return any(shared) and all(one or other for one, other in itertools.pairwise(shared))


def _by_the_inputs(pairs: Sequence[_Pair], runs: RankRuns, ranks: Sequence[RankRuns], noise: Noise) -> Place:
    differing = [pair for pair in pairs if pair.expected.seen.inputs != pair.found.seen.inputs]
    for pair in differing:
        if why := _where_else(pair, runs):
            return Place(Samples.OTHER, pair.step, why)
    same_noise = {Noise.SAME: pairs, Noise.OTHER_AT_FIRST: pairs[1:], Noise.OTHER: []}[noise]
    unexcused = [pair for pair in same_noise if pair in differing]
    if same_noise and not unexcused:
        return Place(Samples.SAME)
    # A tensor of noise is equal too where the noise is the same, and so proves nothing.
    shared = _share_a_part(same_noise or pairs, runs, tensors_count=not same_noise)
    if misplaced := _first_with_known_rows(unexcused if shared else differing, ranks):
        return Place(Samples.OTHER, misplaced.step, "they belong to other steps")
    in_workers = any(began.workers for pair in pairs for _, began in pair.found.drawn)
    if shared or (in_workers and _share_a_part(pairs, runs, tensors_count=True)):
        return Place(Samples.ALTERED if in_workers else Samples.SAME, differing[0].step)
    if noise is not Noise.SAME or in_workers:
        return Place(Samples.UNKNOWN, differing[0].step)
    return Place(Samples.OTHER, differing[0].step, "its model gets other inputs, from the same random state")


def _from_offset(skipped: int, runs: RankRuns, ranks: Sequence[RankRuns], noise: Noise) -> Place:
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
            place = by_loaders or _by_the_inputs(pairs, runs, ranks, noise)
    return replace(place, skipped=skipped)


def compare(runs: RankRuns, ranks: Sequence[RankRuns], backwards: int, noise: Noise) -> Place:
    """The save came after so many ``backwards`` of a step, which a resume may repeat or go on from."""
    for unbroken, resumed in runs.pairs:
        if unbroken.state.epoch != resumed.state.epoch:
            why = f"it is in epoch {resumed.state.epoch}, where it should be in epoch {unbroken.state.epoch}"
            return Place(Samples.OTHER, unbroken.number, why)
    places = [_from_offset(skipped, runs, ranks, noise) for skipped in dict.fromkeys([0, backwards])]
    return min(places, key=lambda place: place.samples.value)
