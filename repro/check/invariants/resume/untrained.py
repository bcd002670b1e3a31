"""What no optimizer holds: a model's buffers and frozen weights, a teacher, and a moving average.

Models are paired by their tensors' names and values, because a resumed script may build them in another order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ....catalogue.entries.resume import resume_loses_average, resume_loses_weights
from ....core.events.resume import Holder
from ...finding import Finding, Limit, Verified
from ...rule import Found
from .distances import RESTORED, error, total_distance, total_norm
from .optimizer import weights_difference
from .steps import Checkpoint, RankRuns, TrainingStep

# An average of weights that agree within RESTORED, with the rounding of a few updates.
_FOLLOWING = 10 * RESTORED
_LOW_PRECISION_FOLLOWING = 1e-3  # where such weights are rounded to 16 bits, a few elements may round the other way
_MOST_MOVEMENT = 0.5  # of its norm, in one step. An average that starts at zero is below this from its third update.


def _is_same(one: Holder, other: Holder) -> bool:
    """Within one launch, or on two ranks of it."""
    return one.number == other.number and (bool(one.number) or one.name == other.name)


def _may_be(expected: Holder, found: Holder) -> bool:
    named_alike = bool(expected.number) or not set(expected.aliases).isdisjoint(found.aliases)
    shared = set(expected.tensors) & set(found.tensors)
    kind = bool(expected.number) == bool(found.number) and expected.trained == found.trained
    return kind and named_alike and 2 * len(shared) > max(len(expected.tensors), len(found.tensors))


def _readings(holder: Holder, step: TrainingStep) -> list[Holder]:
    """From before each forward of the step, and from the step itself."""
    early = [each for batch in step.batches for each in batch.seen.holders]
    return [each for each in (*early, *step.state.holders) if _is_same(each, holder)]


def _differing(expected: Holder, references: Sequence[Holder], resumed: TrainingStep, bound: float) -> list[str] | None:
    """The tensors that agree at no moment of the step, in the nearest counterpart. ``None`` if there is none."""
    nearest = None
    for counterpart in resumed.state.holders:
        if _may_be(expected, counterpart):
            pairs = [(one.tensors, other.tensors) for one in references for other in _readings(counterpart, resumed)]
            names = []
            for name in filter(counterpart.tensors.__contains__, expected.tensors):
                if all(error(one[name], other[name]) > bound for one, other in pairs if name in one and name in other):
                    names.append(name)
            nearest = names if nearest is None or len(names) < len(nearest) else nearest
    return nearest


def _history(holder: Holder, steps: Sequence[TrainingStep]) -> list[Holder]:
    return [each for step in steps for each in step.state.holders if _is_same(each, holder)]


def _is_a_spare_copy(holder: Holder, runs: RankRuns) -> bool:
    """Whether it only repeats the weights of some step, as a copy for evaluation or of the best model does."""
    digests, buffers = set[str](), set[str]()
    for step in runs.first_launch:
        digests.update(tensor.digest for tensor in step.state.optimizer.weights.values())
        for each in step.state.holders:
            if each.trained:
                digests.update(tensor.digest for tensor in each.tensors.values())
                buffers.update(each.buffers)
    return all(name in buffers or tensor.digest in digests for name, tensor in holder.tensors.items())


def _is_scratch_space(history: Sequence[Holder], steps: Sequence[TrainingStep]) -> bool:
    """Whether a step fills the collection anew, as with copies of gradients. An average moves only a little."""
    if not any(_is_same(each, history[-1]) for batch in steps[-1].batches for each in batch.seen.holders):
        return True
    moved = total_distance(history[-2].tensors, history[-1].tensors) if len(history) > 1 else 0.0
    return moved > _MOST_MOVEMENT * total_norm(history[-1].tensors)


def _matters(holder: Holder, runs: RankRuns) -> bool:
    """Training calls it or keeps changing it. One call may be an evaluation's."""
    if holder.trained or sum(each.called for each in _history(holder, runs.unbroken)) > 1:
        return True
    history = _history(holder, runs.first_launch)
    if not holder.number and _is_scratch_space(history, runs.first_launch):
        return False
    states = {tuple(tensor.digest for tensor in each.tensors.values()) for each in history}
    return len(states) > 1 and not _is_a_spare_copy(holder, runs)


def _lost_at(index: int, holder: Holder, runs: RankRuns, first_rank: RankRuns) -> list[str] | None:
    """A replica may get rank 0's buffers in place of its own, just as DDP would give it."""
    unbroken, resumed = runs.pairs[index]
    references = _readings(holder, unbroken)
    for theirs in first_rank.unbroken[index : index + 1] if runs is not first_rank else ():
        if not weights_difference(theirs.state.optimizer, unbroken.state.optimizer):
            for counterpart in theirs.state.holders:
                references += _readings(counterpart, theirs) if _may_be(holder, counterpart) else []
    following = _LOW_PRECISION_FOLLOWING if unbroken.state.low_precision else _FOLLOWING
    return _differing(holder, references, resumed, following if index else RESTORED)


def _finding(checkpoint: Checkpoint, holder: Holder, names: Sequence[str], step: int, runs: RankRuns) -> Finding:
    rank = runs.rank
    if holder.trained and set(names) <= set(holder.buffers):
        summary = f"after the resume, buffers of {holder.name} on rank {rank} are not those of the unbroken run"
        return checkpoint.lost(resume_loses_weights.BUG, summary, step, names)
    history = [
        [each.tensors[name].digest for name in names if name in each.tensors]
        for each in _history(holder, runs.first_launch)
    ]
    if holder.trained and all(digests == history[0] for digests in history):
        summary = f"after the resume, frozen weights of {holder.name} on rank {rank} are not those of the unbroken run"
        return checkpoint.lost(resume_loses_weights.BUG, summary, step, names)
    part = f"the part of {holder.name} that no optimizer trains" if holder.trained else holder.name
    summary = (
        f"the resume loses a moving average, a teacher or another copy of the weights: on rank {rank}, {part} is not "
        f"what it is at step {step} of the unbroken run"
    )
    return checkpoint.lost(resume_loses_average.BUG, summary, step, list(filter(None, names)))


def as_loaded(checkpoint: Checkpoint, runs: RankRuns, first_rank: RankRuns) -> Iterator[Found]:
    """What agrees again at the next step was a cache."""
    step = runs.unbroken[0]
    for holder in step.state.holders:
        if not _matters(holder, runs):
            continue
        lost = _lost_at(0, holder, runs, first_rank)
        again = _lost_at(1, holder, runs, first_rank) if lost and len(runs.pairs) > 1 else None
        if lost and (again is None or set(lost) & set(again)):
            yield _finding(checkpoint, holder, lost, step.number, runs)
        elif lost is None and holder.number:
            yield Limit(f"{holder.name}, which the resumed run does not have at its first step")
        elif lost is not None:
            what = (
                f"the buffers and other weights of {holder.name}" if holder.trained else f"the tensors of {holder.name}"
            )
            yield Verified(f"the resume brings back {what}")


def as_updated(checkpoint: Checkpoint, runs: RankRuns, index: int) -> Iterator[Finding]:
    """At a later step, up to which training was the same. An average may have lost a count, or be made only later."""
    step = runs.unbroken[index]
    for holder in step.state.holders:
        if _matters(holder, runs):
            lost = [name for name in _lost_at(index, holder, runs, runs) or () if name not in holder.buffers]
            if lost:
                yield _finding(checkpoint, holder, lost, step.number, runs)
