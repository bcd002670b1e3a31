"""Tells a user's model that cannot be compared from one that DDP trains wrongly."""

from __future__ import annotations

from collections.abc import Sequence

from ..core import parity
from ..core.cell import Precision
from ..core.events.matrix import BatchesBuilt, NoLargeBatch, ReplayEnded
from ..core.outcome import Comparison
from ..core.text import some
from ..core.trace import Trace

# Well inside the bound, so that noise which is just below it here is not just above it against the ranks.
_REPEAT_BOUND = parity.REPLAY_BOUND / 4


def not_repeatable(ranks: Sequence[Trace], replay: Trace, again: Trace) -> str:
    """Why one device does not even agree with itself, or the empty string."""
    if len({trace.of(BatchesBuilt)[0] for trace in (*ranks, replay, again)}) > 1:
        return (
            "the factory gives different batches in different processes. Make it ignore the rank, and seed any "
            "generator of its own"
        )
    firsts, seconds = [], []
    for theirs, first, second in zip(ranks[0].steps, replay.steps, again.steps):
        if theirs.skipped:
            continue
        if not all(weight.finite for weight in first.before.values()):
            break  # the replay starts each step from the ranks' weights, which the model is not to blame for
        if any(gradient and not gradient.finite for gradient in first.gradients.values()):
            return "the model's gradients are not finite on one device either. Check its loss, or use 32-true"
        if any(gradient and not gradient.finite for gradient in theirs.gradients.values()):
            break  # nor for their gradients, on which it steps
        firsts.append(first)
        seconds.append(second)
    measures = parity.compare_gradients([Trace(tuple(seconds))], Trace(tuple(firsts)), bound=_REPEAT_BOUND)
    difference = parity.first_difference(measures)
    if not difference:
        return _update_not_repeatable(Trace(tuple(firsts)), Trace(tuple(seconds)))
    cause = _cause(again.of(ReplayEnded)[0])
    return f"the model is not repeatable on one device (two runs differ by {difference.error:.2g}): {cause}"


def _update_not_repeatable(first: Trace, second: Trace) -> str:
    """Of a large model, the replays get only a sample of the ranks' gradients, and step on their own for the rest."""
    if parity.first_difference(parity.compare_updates([second], first, _REPEAT_BOUND)):
        return "the optimizer's update is not repeatable on one device. Use one that treats each element alone"
    return ""


def _cause(ended: ReplayEnded) -> str:
    if ended.drew_random_numbers:
        return "it draws random numbers other than through dropout layers. Turn that off in the factory"
    if ended.changed_buffers:
        return f"its forward changes buffers ({some(ended.changed_buffers)}). Put those layers in eval mode"
    return "it keeps state between batches, draws random numbers, or uses a nondeterministic or half-precision op"


def no_large_batch(replay: Trace, large_batch: Trace, precision: Precision) -> str:
    """Why one large batch is not what this model's micro-batches add up to even on one device, or the empty string."""
    for obstacle in large_batch.of(NoLargeBatch):
        return f"the batches cannot be joined into one ({obstacle.reason})"
    bound = parity.LARGE_BATCH_BOUND[precision] - parity.REPLAY_BOUND
    if parity.first_difference(parity.compare_gradients([replay], large_batch, Comparison.LARGE_BATCH, bound)):
        return (
            "micro-batches do not add up to it on one device either. That is no fault: it comes with BatchNorm, a "
            "summed loss, a mean over tokens, or much rounding"
        )
    return ""
