"""Compares the first steps of a resumed run with those that followed the save in the run that saved.

What can be named is compared directly. If all of that agrees, the gradients and updates must agree too, which shows
the state that has no name here: a loss's weight that depends on the step, or a comm hook's error feedback.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from ....catalogue.entries.resume import (
    resume_changes_dataset,
    resume_changes_mode,
    resume_differs,
    resume_from_scratch,
    resume_loses_place,
    resume_loses_random_state,
    resume_loses_window,
)
from ....core.sketches import present
from ....core.text import some
from ...finding import Doubt, Finding, Gap, Limit, Verified
from ...rule import Found
from . import distances, optimizer, randomness, samples, untrained
from .samples import Noise, Place, Samples
from .steps import Checkpoint, RankRuns, TrainingStep

# The same kernels get the same numbers, so only the order of a sum may differ: DDP rebuilds its buckets after the first
# step, and a GPU adds in any order. These allow for that in float32 with TF32, and for gradients in 16 bits.
_GRADIENTS, _LOW_PRECISION_GRADIENTS = 1e-3, 2e-2
# Of the size of the update, where the gradients agree to the last bits. Adam magnifies those where one is near zero.
_UPDATE = 2e-2
NO_GRADIENTS = Limit("the gradients, and so any state that only they show: the random numbers differ")


def _gradient_error(unbroken: TrainingStep, resumed: TrainingStep) -> tuple[float, float]:
    """And its bound."""
    size = max(distances.total_norm(unbroken.gradients), distances.total_norm(resumed.gradients))
    distance = distances.total_distance(unbroken.gradients, resumed.gradients)
    bound = _LOW_PRECISION_GRADIENTS if unbroken.state.low_precision else _GRADIENTS
    return (min(distance / size, 2.0) if size else 0.0), bound


def _starts_from_scratch(checkpoint: Checkpoint, runs: RankRuns) -> bool:
    unbroken, resumed = runs.pairs[0]
    expected, found, start = unbroken.state.optimizer, resumed.state.optimizer, runs.first_launch[0]
    if not optimizer.weights_difference(expected, found) or optimizer.state_difference(start.state.optimizer, found):
        return False
    # Without a seed, a new model is about as far from the trained one as that is large.
    distance = distances.total_distance(expected.weights, found.weights)
    is_unrelated = distance > distances.total_norm(expected.weights) / 2
    is_new = is_unrelated or not optimizer.weights_difference(start.state.optimizer, found)
    inputs = [[batch.seen.inputs for batch in step.batches] for step in (start, resumed)]
    return not checkpoint.loaded_at or (is_new and (bool(expected.state) or inputs[0] == inputs[1]))


def _window(checkpoint: Checkpoint, runs: RankRuns, place: Place, noisy: bool) -> Iterator[Found]:
    """The resumed run goes on from the middle of a step."""
    unbroken, resumed = runs.pairs[0]
    error, bound = _gradient_error(unbroken, resumed)
    carried = resumed.batches[0].seen.carried and len(resumed.batches) + place.skipped == len(unbroken.batches)
    if error > bound and not (noisy and carried):
        summary = (
            f"the resume loses the gradients of a half-done window: the checkpoint came after {place.skipped} of the "
            f"{len(unbroken.batches)} micro-batches of step {unbroken.number}, and the step is taken without them"
        )
        yield checkpoint.lost(resume_loses_window.BUG, summary, unbroken.number)


def _data(checkpoint: Checkpoint, runs: RankRuns, place: Place) -> Iterator[Found]:
    how = f"at step {place.step}, rank {runs.rank} trains on other samples than in the unbroken run; {place.why}"
    if place.samples is Samples.OTHER_DATASET:
        yield checkpoint.lost(resume_changes_dataset.BUG, f"the resume changes the dataset: {how}", place.step)
    elif place.samples is Samples.OTHER:
        yield checkpoint.lost(resume_loses_place.BUG, f"the resume loses the position in the data: {how}", place.step)
    elif place.samples is Samples.UNKNOWN:
        yield Gap(
            f"the position in the data: from step {place.step} the model gets other inputs, which may be other "
            "samples or other noise. Restore the random state, and check again",
            Doubt.SAMPLES_UNKNOWN,
        )
    elif place.samples is Samples.ALTERED:
        summary = (
            f"the resume loses the loader's random state: from step {place.step} its batches hold other values, as "
            "from an augmentation or a draw with replacement"
        )
        yield checkpoint.lost(resume_loses_random_state.BUG, summary, place.step, warning=True)
    else:
        yield Verified("the resumed run trains on the samples that followed the save")


def _modes(checkpoint: Checkpoint, runs: RankRuns) -> Iterator[Finding]:
    """An evaluation may come before one of the steps, but not before all."""
    modes = []
    for pair in runs.pairs:
        if all(step.batches for step in pair):
            modes.append([collections.Counter(step.batches[-1].seen.in_eval_mode) for step in pair])
    if modes and all(expected != found for expected, found in modes):
        expected, found = modes[-1]
        now, then = ("eval", "train") if found - expected else ("train", "eval")
        layers = some(sorted((found - expected) or (expected - found)), 4)
        summary = f"after the resume, layers run in {now} mode that the unbroken run has in {then} mode: {layers}"
        yield checkpoint.lost(resume_changes_mode.BUG, summary, runs.unbroken[0].number)


def _trajectory(checkpoint: Checkpoint, ranks: Sequence[RankRuns]) -> Iterator[Found]:
    """Step by step, for as long as rounding has not taken the weights apart."""
    latest: dict[tuple[int, int], tuple[TrainingStep, float]] = {}  # by rank and optimizer, with its gradients' error
    for index in range(min(len(runs.pairs) for runs in ranks)):
        apart = False
        for runs in ranks:
            unbroken, resumed = runs.pairs[index]
            expected, found = unbroken.state.optimizer, resumed.state.optimizer
            if weights := optimizer.weights_difference(expected, found):
                earlier, error = latest.get((runs.rank, found.number), (unbroken, 1.0))
                update = distances.total_distance(earlier.state.optimizer.weights, expected.weights)
                if (
                    error <= distances.RESTORED
                    and distances.total_distance(expected.weights, found.weights) > _UPDATE * update
                ):
                    summary = f"after the resume, the same gradients give another update at step {earlier.number}"
                    yield checkpoint.lost(resume_differs.BUG, summary, earlier.number, weights.names)
                apart = True
        if apart:
            yield Limit(f"the gradients from step {unbroken.number}, by when rounding has changed the weights")
            return
        for runs in ranks:
            unbroken, resumed = runs.pairs[index]
            error, bound = _gradient_error(unbroken, resumed)
            latest[runs.rank, resumed.state.optimizer.number] = unbroken, error
            if error > bound:
                summary = (
                    f"after the resume, the same weights and inputs give other gradients at step {unbroken.number} "
                    f"(relative difference {error:.2g})"
                )
                names = distances.compare(unbroken.gradients, resumed.gradients, bound).names
                frozen = sorted(set(present(unbroken.gradients)) ^ set(present(resumed.gradients)))
                if frozen and set(unbroken.gradients) == set(resumed.gradients):
                    summary = f"after the resume, other layers are frozen or unused at step {unbroken.number}"
                    names = tuple(frozen)
                yield checkpoint.lost(resume_differs.BUG, summary, unbroken.number, names)
                return
            yield Verified("the resumed run gets the gradients of the unbroken run", error, bound)
        yield from untrained.as_updated(checkpoint, ranks[0], index) if index else ()


def _state(checkpoint: Checkpoint, runs: RankRuns, ranks: Sequence[RankRuns]) -> Iterator[Found]:
    for unbroken, resumed in runs.first_of_each_optimizer:
        expected, found = unbroken.state.optimizer, resumed.state.optimizer
        if not distances.are_alike(expected.weights, found.weights):
            summary = f"after the resume, step {unbroken.number} trains other parameters than in the unbroken run"
            names = sorted(set(expected.weights) ^ set(found.weights))
            yield checkpoint.lost(resume_differs.BUG, summary, unbroken.number, names)
            return
        yield from optimizer.weights_and_state(checkpoint, expected, found, unbroken.number, runs.rank)
    yield from untrained.as_loaded(checkpoint, runs, ranks[0])
    yield from optimizer.schedule(checkpoint, runs, ranks)
    yield from optimizer.loss_scale(checkpoint, runs)
    stepped = {unbroken.state.optimizer.number for unbroken, _ in runs.pairs}
    if any(step.state.optimizer.number not in stepped for step in runs.before):
        yield Limit("the weights and the state of an optimizer that took none of the compared steps")


def _faults(found: Sequence[Found]) -> bool:
    return any(isinstance(each, Finding) and not each.warning for each in found)


def compare(checkpoint: Checkpoint, ranks: Sequence[RankRuns], only_the_state: bool = False) -> list[Found]:
    """Every rank has at least one pair of steps."""
    if all(_starts_from_scratch(checkpoint, runs) for runs in ranks):
        summary = "the resumed run starts from scratch: it has neither the weights nor the optimizer of the checkpoint"
        return [checkpoint.lost(resume_from_scratch.BUG, summary, ranks[0].unbroken[0].number)]
    found = [each for runs in ranks for each in _state(checkpoint, runs, ranks)]
    if only_the_state:
        return found
    other_state, other_noise = _faults(found), any(map(randomness.differing, ranks))
    borrowed, backwards = any(map(randomness.made_up_for, ranks)), checkpoint.saved.position.backwards
    noise = Noise.OTHER if other_state or other_noise else Noise.OTHER_AT_FIRST if borrowed else Noise.SAME
    places = [samples.compare(runs, ranks, backwards, noise) for runs in ranks]
    same_inputs = all(place.samples is Samples.IDENTICAL for place in places)
    noisy = other_noise or (borrowed and not same_inputs) or any(place.samples is Samples.ALTERED for place in places)
    errors = [_gradient_error(*pair) for runs in ranks for pair in runs.pairs]
    identical = same_inputs and all(error <= bound for error, bound in errors)
    other_modes = [] if identical else [each for runs in ranks for each in _modes(checkpoint, runs)]
    # Layers in another mode draw other numbers, from a state that may have come back.
    found += [*other_modes, *randomness.compare(checkpoint, ranks, without_effect=identical or bool(other_modes))]
    for runs, place in zip(ranks, places):
        found += _data(checkpoint, runs, place)
        if place.skipped and place.samples not in (Samples.OTHER, Samples.OTHER_DATASET):
            found += _window(checkpoint, runs, place, noisy or other_state)
    if _faults(found):
        return found
    if (noisy and not identical) or any(place.samples is Samples.UNKNOWN for place in places):
        return [*found, NO_GRADIENTS]
    if borrowed:
        found.append(
            Limit("the resumed run's own random numbers: it was given the unbroken run's, to compare the rest")
        )
    return [*found, *_trajectory(checkpoint, ranks)]
